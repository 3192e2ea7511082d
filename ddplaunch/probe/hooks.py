"""Every hook that the probe puts into a rank. docs/probe.md is checked against this table."""

from functools import partial
from typing import TYPE_CHECKING

from . import step_hooks
from .patching import Hook

if TYPE_CHECKING:
    from .nan_trace import Tracer
    from .probe import Probe

_C10D = "torch.distributed.distributed_c10d"
_DDP = "torch.nn.parallel.distributed"
_LOADER = "torch.utils.data.dataloader"
_GRAPHS = "torch.cuda.graphs"
_SCALER = "torch.amp.grad_scaler"
_OPTIMIZER = "torch.optim.optimizer"

# The values of --on-nan under which a feature is on. The others always are.
NAN_FEATURES = {"NaN watch": ("stop", "skip", "warn"), "--on-nan skip": ("skip",)}


# fmt: off
def watchers(probe: "Probe") -> list[Hook]:
    """They only look."""
    endings, children, groups, cuda = probe.endings, probe.children, probe.groups, probe.cuda
    caught, ddp, loaders = probe.caught, probe.ddp, probe.loaders
    samplers = probe.samplers
    return [
        Hook("sys", "exit", "exits", "The line that asked to exit, and the values there",
             before=endings.exit_called),
        Hook("_sitebuiltins", "Quitter.__call__", "exits", "The same for `exit()` and `quit()`",
             before=endings.quit_called),
        Hook("os", "_exit", "exits", "Its line, and after code 0 which collectives the rank has finished",
             before=endings.hard_exit_called),
        Hook("threading", "_shutdown", "exits", "An exception is reported though a thread pool keeps the rank alive",
             before=endings.interpreter_leaving),
        Hook("multiprocessing.process", "BaseProcess.run", "workers", "Workers of `mp.spawn` are watched as ranks",
             before=children.starting, after=children.ended),
        Hook("multiprocessing.process", "BaseProcess.start", "exits", "Names a child that Python waits for at exit",
             before=children.to_be_started),
        Hook("multiprocessing.spawn", "get_preparation_data", "workers",
             "Adds a pickled call that loads a dormant probe in a spawned child", replace=children.add_probe_to),
        Hook("torch", "", "start-up", "Once it is imported: carries out `--set-device`",
             after=probe.torch_imported),
        Hook("torch.version", "", "start-up", "As torch begins to load, the launcher starts the store",
             after=probe.importing_torch),
        Hook("torch.autograd", "_engine_run_backward", "steps",
             "Counts and times backward passes, reads the loss, and asks DDP whether every gradient came",
             replace=partial(step_hooks.run_backward, probe)),
        Hook(_DDP, "dist.Reducer.prepare_for_forward", "steps",
             "Counts DDP's forward passes, to find a skipped backward pass",
             replace=partial(step_hooks.prepare_for_forward, probe)),
        Hook("torch.distributed.fsdp._fully_shard._fsdp_state", "FSDPState._init_shared_state", "steps",
             "Wraps the root's `_root_pre_forward`, to count FSDP2's likewise", after=probe.sharded_root_found),
        Hook(_DDP, "DistributedDataParallel.__init__", "DDP's rules", "Names and shapes, in case the models differ",
             before=ddp.wrapping_begins, returned=probe.wrapped),
        Hook(_DDP, "DistributedDataParallel._run_ddp_forward", "findings",
             "Times a forward pass, sees its exception, and hashes the first 12 inputs",
             replace=partial(step_hooks.run_ddp_forward, probe)),
        Hook(_OPTIMIZER, "Optimizer._optimizer_step_code", "findings", "Counts updates",
             replace=partial(step_hooks.optimizer_step_code, probe)),
        Hook("torch.nn.modules.module", "Module.load_state_dict", "findings",
             "Weights loaded on one rank only, or again for a sweep's next trial", before=probe.state_loaded),
        Hook("torch.utils.data.dataset", "random_split", "findings", "Its line", returned=samplers.split_made),
        Hook(_LOADER, "DataLoader.__init__", "findings", "Its line", returned=samplers.loader_made),
        Hook(_LOADER, "_BaseDataLoaderIter.__init__", "findings", "How the loader shards and shuffles",
             after=samplers.reading_begins),
        Hook(_LOADER, "_BaseDataLoaderIter.__next__", "findings",
             "Times it; hashes the first batches; notes indices and shapes, for a sample that holds NaN",
             replace=partial(step_hooks.next_batch, probe)),
        Hook("logging", "Logger.error", "caught exceptions", "One that is logged, on a muted rank too",
             replace=caught.on_lookup),
        Hook("logging", "Logger.warning", "caught exceptions", "The same", replace=caught.on_lookup),
        Hook("logging", "LoggerAdapter.exception", "caught exceptions", "The same", replace=caught.on_lookup),
        Hook("traceback", "TracebackException.__init__", "caught exceptions", "One that is printed or formatted",
             before=caught.look),
        Hook(_C10D, "destroy_process_group", "caught exceptions", "One that the script cleans up after",
             before=caught.look),
        Hook("torch._utils", "ExceptionWrapper.__init__", "data", "A worker's exception takes its sample's index along",
             returned=loaders.worker_raised),
        Hook(_LOADER, "_BaseDataLoaderIter._next_index", "data", "An epoch's order, and which batches a worker has",
             replace=partial(step_hooks.next_index, probe)),
        Hook(_LOADER, "_MultiProcessingDataLoaderIter._shutdown_workers", "data", "Those of one that has died",
             before=loaders.workers_end),
        Hook(_LOADER, "_BaseDataLoaderIter.__init__", "progress", "Batches count as progress",
             after=probe.activity.loader_made),
        Hook("logging.handlers", "QueueHandler.enqueue", "progress", "So does logging through a queue",
             after=probe.activity.worked),
        Hook("concurrent.futures._base", "Future.result", "progress", "So does collecting a result",
             after=probe.activity.result_collected),
        Hook(_GRAPHS, "CUDAGraph.replay", "CUDA graphs", "Is progress; counts the graph's steps, and reads their loss",
             returned=probe.graph_replayed),
        Hook(_GRAPHS, "CUDAGraph.capture_begin", "CUDA graphs", "The probe makes no CUDA call during a capture",
             before=probe.capture_begins, after=cuda.capture_begun),
        Hook(_GRAPHS, "CUDAGraph.capture_end", "CUDA graphs", "Notes the steps and the collectives that were captured",
             before=probe.capture_ends, after=cuda.capture_ended),
        Hook(_GRAPHS, "CUDAGraph.reset", "CUDA graphs", "Lets go of that graph's loss", before=probe.graphs.reset),
        Hook(_C10D, "_new_process_group_helper", "deadlocks",
             "Tells the default group from others; up to torch 2.10, turns the flight recorder on",
             before=groups.creating),
        Hook(_C10D, "destroy_process_group", "deadlocks", "A rank that has left will enter no more collectives",
             before=groups.destroying),
        Hook(_C10D, "_new_group_with_tag", "deadlocks", "Finds a `new_group` that some ranks left out",
             before=groups.subgroup_asked_for),
        Hook(_C10D, "_check_single_tensor", "deadlocks",
             "Notes a collective's line, and an exception that one in `finally` would hide",
             before=probe.tensor_checked),
        Hook(_C10D, "BarrierOptions.__init__", "deadlocks", "Notes a barrier's line",
             before=probe.log.collective_begins),
        Hook(_C10D, "_add_ephemeral_timeout_for_all_pgs", "deadlocks", "A longer timeout is a longer hang limit",
             before=groups.extending_timeouts, is_optional=True),
        Hook(_C10D, "ProcessGroup._start_coalescing", "deadlocks",
             "The sends of a batch run together; before torch 2.7 they make a group's numbers unequal",
             before=groups.batching),
        Hook(_C10D, "_time_estimator", "deadlocks", "A simulated collective makes a group's numbers unequal",
             before=groups.simulating, is_optional=True),
        Hook("torch.distributed.c10d_logger", "_get_msg_dict", "deadlocks", "A call that has raised is not waited for",
             before=groups.call_logged),
        Hook(_OPTIMIZER, "Optimizer.__init__", "steps", "Which parameters are trained",
             after=probe.optimizer_made),
        *(Hook("torch.nn.init", name, "NaN watch", "Weights drawn anew, for a sweep's next trial",
               before=probe.weights.initialised)
          for name in ("kaiming_uniform_", "_no_grad_uniform_", "_no_grad_normal_")),
        Hook("torch.utils", "swap_tensors", "NaN watch", "Drops our weak references, which torch would refuse",
             before=probe.weights.swapping),
        Hook(_SCALER, "GradScaler.__init__", "NaN watch", "An overflow that a scaler drops is healthy",
             after=probe.nan.scaler_made),
    ]


def guards(probe: "Probe") -> list[Hook]:
    """They can change what a call does."""
    saves, skipper = probe.saves, probe.skipper
    saving = "A stop waits for the write, and the file that it replaces is kept"
    return [
        Hook("torch.serialization", "save", "saves", "Tries again if it was the kept file that left too little room",
             replace=saves.again_with_more_room),
        Hook("torch.serialization", "save", "saves", saving,
             before=saves.torch_save_begins, failed=saves.failed, after=saves.torch_save_ends),
        Hook("torch.distributed.checkpoint.state_dict_saver", "_save_state_dict", "saves", saving,
             before=saves.distributed_save_begins, failed=saves.failed, after=saves.ends),
        Hook("safetensors.torch", "save_file", "saves", saving,
             before=saves.safetensors_save_begins, failed=saves.failed, after=saves.ends),
        Hook("torch.jit._script", "RecursiveScriptModule.save", "saves", saving,
             before=saves.script_module_save_begins, failed=saves.failed, after=saves.ends),
        Hook("os", "closerange", "own thread", "Waits until the probe's thread has no file open",
             before=probe.thread.pause, after=probe.thread.resume),
        Hook("sys", "_current_frames", "own thread", "Leaves out the probe's thread, which `threading` does not know",
             replace=probe.hide_own_thread),
        Hook("torch.distributed.rendezvous", "_create_c10d_store", "own port",
             "A script that picks its own port serves the store itself", replace=probe.store_client.steer),
        Hook(_C10D, "_nccl2_device", "workers", "Workers of `mp.spawn` get a GPU each, as under plain `python`",
             replace=probe.children.without_parents_local_rank, is_optional=True),
        Hook(_C10D, "destroy_process_group", "gloo's exit", "Pauses 50 ms on gloo, where torch can deadlock at exit",
             after=probe.groups.let_gloo_finish),
        Hook(_OPTIMIZER, "Optimizer.__init__", "--on-nan skip",
             "Adds a global step hook that drops an update with a bad gradient", after=skipper.optimizer_made),
        Hook(_SCALER, "GradScaler.step", "--on-nan skip", "Mends buffers after a step that the scaler dropped",
             after=skipper.scaler_stepped),
    ]


def for_children(probe: "Probe") -> list[Hook]:
    """Only in a process that `multiprocessing` has started."""
    return [
        Hook("os", "putenv", "workers", "Whether a worker has set a `LOCAL_RANK` of its own",
             before=probe.children.variable_set),
    ]


def for_restarts(probe: "Probe") -> list[Hook]:
    """Only in a job that may be restarted."""
    resuming, why = probe.resuming, "Whether a restarted attempt has read a checkpoint"
    return [
        Hook("torch.serialization", "load", "restarts", why, before=resuming.loading),
        Hook("safetensors.torch", "load_file", "restarts", why, before=resuming.loading),
        Hook("torch.distributed.checkpoint.state_dict_loader", "_load_state_dict", "restarts", why,
             before=resuming.loading_distributed),
    ]


def after_a_save_without_a_load(probe: "Probe") -> list[Hook]:
    why = "Whether that save replaces an earlier attempt's"
    return [Hook("os", name, "restarts", why, before=probe.resuming.renaming) for name in ("replace", "rename")]


def for_debugging(probe: "Probe") -> list[Hook]:
    """Only under --debug."""
    return [Hook("pdb", "set_trace", "--debug", "`breakpoint()` waits for its turn", replace=probe.debugger.set_trace)]


def for_tracing(tracer: "Tracer") -> list[Hook]:
    """Only under --trace-nan, from its step on, with a `TorchFunctionMode`."""
    return [
        Hook("torch.nn.modules.module", "Module._call_impl", "--trace-nan", "Which module an operation is in",
             replace=tracer.noting_module),
        Hook("torch.autograd", "_engine_run_backward", "--trace-nan", "Adds a hook to each node of the graph",
             before=tracer.backward_begins),
    ]


def for_cpu(_: "Probe") -> list[Hook]:
    """Only under --cpu."""
    from . import cpu

    machine, feature = cpu.Cpu(), "--cpu"
    average = "`ReduceOp.AVG` is a sum and a division"
    return [
        Hook("torch", "", feature, "A `TorchFunctionMode` puts tensors on the CPU. To code outside torch, `torch.cuda` "
             "and `torch.accelerator` show a GPU for each rank, with idle streams and free memory",
             after=machine.torch_imported),
        Hook("torch.autograd", "_engine_run_backward", feature, "That mode holds in a backward pass",
             replace=machine.in_mode),
        Hook("threading", "Thread._bootstrap_inner", feature, "And in new threads", replace=machine.in_mode),
        Hook("torch.nn.modules.module", "Module.to", feature, "To the CPU", replace=cpu.with_cpu_first),
        Hook("torch.serialization", "default_restore_location", feature, "The same, for `torch.load`",
             replace=cpu.with_cpu_device),
        Hook("torch.utils._device", "DeviceContext.__init__", feature, "The same, for a default device",
             replace=cpu.with_cpu_device),
        Hook("torch.amp.autocast_mode", "autocast.__init__", feature, "The CPU's, with the same type",
             replace=cpu.with_cpu_device),
        Hook(_SCALER, "GradScaler.__init__", feature, "The CPU's", replace=cpu.with_cpu_device),
        Hook("torch.distributed.device_mesh", "init_device_mesh", feature, "The CPU's", replace=cpu.with_cpu_device),
        Hook(_C10D, "init_process_group", feature, "On gloo", replace=cpu.with_gloo),
        Hook(_C10D, "new_group", feature, "On gloo", replace=cpu.with_gloo),
        Hook(_C10D, "all_reduce", feature, average, replace=cpu.with_average),
        Hook(_C10D, "reduce", feature, average, replace=cpu.with_average),
        Hook(_C10D, "barrier", feature, "Without `device_ids`", replace=cpu.without_device_ids),
        Hook(_DDP, "DistributedDataParallel.__init__", feature, "Without `device_ids`", replace=cpu.without_device_ids),
        Hook(_LOADER, "DataLoader.__init__", feature, "Without pinned memory", replace=cpu.without_pinning),
        Hook(_OPTIMIZER, "Optimizer.__init__", feature, "Not `capturable`", replace=cpu.not_capturable),
        Hook("torch.nn.modules.batchnorm", "SyncBatchNorm.convert_sync_batchnorm", feature,
             "Leaves batch norm as it is", replace=cpu.unconverted),
    ]
# fmt: on
