"""The table of the hooks that `--cpu` adds."""

from ...probe.connection import Connection
from ...probe.patching import Hook
from ...probe.torch_api import targets
from ...probe.torch_api.targets import C10D, DDP
from . import flex_attention, machine, sync_batch_norm


# fmt: off
def for_cpu(connection: Connection) -> list[Hook]:
    own, feature = machine.Cpu(connection), "--cpu"
    average = "`ReduceOp.AVG` and `PREMUL_SUM` are a sum and a factor"
    return [
        Hook("torch", feature, "A `TorchFunctionMode` puts tensors on the CPU. To code outside torch, `torch.cuda` "
             "and `torch.accelerator` show a GPU for each rank, with idle streams and free memory",
             after=own.torch_imported),
        Hook(targets.RUN_BACKWARD, feature, "That mode holds in a backward pass", wrap=own.in_mode),
        Hook("threading:Thread._bootstrap_inner", feature, "The same in new threads", wrap=own.in_mode),
        Hook("torch.nn.modules.module:Module.to", feature, "To the CPU", wrap=machine.with_cpu_first),
        Hook("torch.serialization:default_restore_location", feature, "The same, for `torch.load`",
             wrap=machine.with_cpu_device),
        Hook(targets.DEFAULT_DEVICE, feature, "The same, for a default device", wrap=machine.with_cpu_device),
        Hook("torch.amp.autocast_mode:autocast.__init__", feature, "The CPU's, with the same type",
             wrap=machine.with_cpu_device),
        Hook("torch.amp.grad_scaler:GradScaler.__init__", feature, "The CPU's", wrap=machine.with_cpu_device),
        Hook("torch.distributed.device_mesh:init_device_mesh", feature, "The CPU's", wrap=machine.with_cpu_device),
        Hook(C10D + "init_process_group", feature, "On gloo", wrap=machine.with_gloo),
        Hook(C10D + "new_group", feature, "On gloo", wrap=machine.with_gloo),
        Hook(C10D + "all_reduce", feature, average, wrap=machine.with_average),
        Hook(C10D + "reduce", feature, average, wrap=machine.with_average),
        Hook(C10D + "reduce_scatter_tensor", feature, average, wrap=machine.with_average),
        Hook(C10D + "reduce_scatter_single", feature, average, wrap=machine.with_average, is_optional=True),
        Hook(C10D + "barrier", feature, "Without `device_ids`", wrap=machine.without_device_ids),
        Hook(DDP + "__init__", feature, "Without `device_ids`", wrap=machine.without_device_ids),
        Hook("torch.utils.data.dataloader:DataLoader.__init__", feature, "Without pinned memory",
             wrap=machine.without_pinning),
        Hook("torch.optim.optimizer:Optimizer.__init__", feature, "Not `capturable`", wrap=machine.not_capturable),
        Hook("torch.nn.modules.batchnorm:SyncBatchNorm.forward", feature, "With statistics over all ranks",
             wrap=sync_batch_norm.over_all_ranks),
        Hook("torch.nn.attention.flex_attention:flex_attention", feature, "As plain attention, with a backward pass",
             wrap=flex_attention.over_all_scores, is_optional=True),
        Hook("torch.nn.attention.flex_attention:flex_attention", feature, "Its line, for a note",
             before=own.branches.attention_imitated, is_optional=True),
        Hook(targets.DDP_REFUSES_SYNC_BATCH_NORM, feature, "DDP takes it on the CPU", wrap=sync_batch_norm.left_out),
    ]
# fmt: on
