"""torch's private functions and attributes, under plain names. None of them computes with a tensor's values."""

import inspect
import sys
from collections.abc import Iterable
from operator import attrgetter, methodcaller
from types import CodeType
from typing import Any

# Each key becomes an attribute of this module at its first use, since the script may not have imported torch yet.
_IN_TORCH = {
    "TensorBase": "_C.TensorBase",
    "no_function_modes": "_C.DisableTorchFunction",
    "no_dispatch_modes": "_C._DisableTorchDispatch",
    "function_modes": "overrides._get_current_function_mode_stack",
    "without_top_function_mode": "overrides._pop_mode_temporarily",
    "default_device_state": "_GLOBAL_DEVICE_CONTEXT",
    "is_in_func_transform": "_C._are_functorch_transforms_active",
    "is_func_wrapped": "_C._functorch.is_functorch_wrapped_tensor",
    "jit_tracing_state": "_C._get_tracing_state",
    "graph_task_id": "_C._current_graph_task_id",  # -1 outside a backward pass
    "current_node": "_C._current_autograd_node",
    "next_node_number": "autograd._get_sequence_nr",
    "autograd_engine": "autograd.Variable._execution_engine",
    "set_compiler": "_C._dynamo.eval_frame.set_eval_frame",
}


def __getattr__(name: str) -> Any:
    if name not in _IN_TORCH:
        raise AttributeError(name)
    globals()[name] = attrgetter(_IN_TORCH[name])(sys.modules["torch"])
    return globals()[name]


# ---- Tensors and modules

LOCAL_SHARD = "_local_tensor"  # the attribute of a DTensor that holds this rank's shard
version_of = attrgetter("_version")
base_of = attrgetter("_base")
storage_id = attrgetter("_cdata")
own_parameters = attrgetter("_parameters")
own_buffers = attrgetter("_buffers")
unsaved_buffers = attrgetter("_non_persistent_buffers_set")
sparse_values = methodcaller("_values")
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")  # wrappers add these to the paths of parameters


def local_shard(tensor: Any) -> Any:
    return getattr(tensor, LOCAL_SHARD, tensor)


def batch_norm_class() -> Any:
    return sys.modules["torch"].nn.modules.batchnorm._BatchNorm


def is_fake(value: Any) -> bool:
    """Whether the tensor has a shape and no values, as in a dry run that counts FLOPs or memory."""
    local = local_shard(value)
    return hasattr(local, "fake_mode") or bool(getattr(local, "is_meta", False))


def is_flattened_by_fsdp(parameter: Any) -> bool:
    return bool(getattr(parameter, "_fsdp_flattened", False)) or hasattr(parameter, "_local_shard")


# ---- DDP and FSDP2

check_every_gradient_came = methodcaller("_check_reducer_finalized")  # takes a reducer; raises RuntimeError


def uses_reducer(ddp: Any) -> bool:
    return not any(getattr(ddp, name, False) for name in ("_use_python_reducer", "_delay_all_reduce_all_params"))


def is_under_join(ddp: Any) -> bool:
    return bool(ddp._join_config.enable)


def communication_hooks(ddp: Any) -> list[Any]:
    return [hook for hook, _ in ddp._comm_hooks]


def ignored_by_ddp(module: Any) -> Any:
    return getattr(module, "_ddp_params_and_buffers_to_ignore", ())


def fsdp_module(root_state: Any) -> Any:
    return root_state._modules[0]


def fsdp_forms(module: Any) -> list[list[Any]]:
    """FSDP2 has a sharded and a whole form of each parameter, and its module holds only one at a time."""
    state = module._get_fsdp_state() if hasattr(type(module), "_get_fsdp_state") else None
    groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    parameters = (vars(parameter) for group in groups if group for parameter in group.fsdp_params)
    return [[fields[name] for name in ("sharded_param", "_unsharded_param") if name in fields] for fields in parameters]


# ---- A DataLoader's iterator

BATCHES_RECEIVED = "_rcvd_idx"  # only an iterator with workers has this attribute
dataset_of = attrgetter("_dataset")
index_sampler_of = attrgetter("_index_sampler")


def worker_pid_for(iterator: Any, batch_number: int) -> int | None:
    """Return the pid of the worker that owes this batch, or None if none does."""
    task = getattr(iterator, "_task_info", {}).get(batch_number, ())
    return iterator._workers[task[0]].pid if len(task) == 1 else None


def inner_schedulers(scheduler: Any) -> Any:
    return getattr(scheduler, "_schedulers", ())


# ---- A GradScaler

scale_of = attrgetter("_scale")  # None before its first use
good_steps_of = attrgetter("_growth_tracker")


# ---- The compiler, and CUDA


def skip_in_compiler(codes: Iterable[CodeType]) -> None:
    """Make torch.compile leave frames of this code alone, and still compile what they call."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    for code in codes:
        if hasattr(frames, "set_code_exec_strategy"):
            actions = frames._FrameAction
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
        else:
            frames.skip_code(code)


def last_divisors(loss: Any) -> list[float]:
    """The plain numbers by which the last few operations before a loss divide."""
    nodes: list[Any] = [getattr(loss, "grad_fn", None)]
    for node in nodes:
        if node and len(nodes) < 16:
            nodes += [producer for producer, _ in node.next_functions if producer]
    others = [node._saved_other for node in nodes if type(node).__name__ == "DivBackward0"]
    return [float(divisor) for divisor in others if divisor is not None and getattr(divisor, "ndim", 0) == 0]


def turn_compiler_off() -> None:
    torch = sys.modules["torch"]
    if hasattr(torch.compiler, "set_stance"):
        torch.compiler.set_stance("force_eager")
    else:
        __import__("torch._dynamo")
        torch._dynamo.config.disable = True


def compiles_backward() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def set_device_when_cuda_starts(device: int) -> None:
    torch = sys.modules["torch"]
    if hasattr(torch._C, "_cuda_setDevice"):
        torch.cuda._lazy_call(lambda: device < torch._C._cuda_getDeviceCount() and torch.cuda.set_device(device))


def register_as_stream_and_event(kind: type) -> None:
    """Before torch 2.6 the compiler checks these base classes as it is imported."""
    sys.modules["torch"]._streambase._StreamBase.register(kind)
    sys.modules["torch"]._streambase._EventBase.register(kind)


def hook_behind_torchs(excepthook: Any) -> Any:
    """torch.distributed puts in an exception hook of its own, which calls the one before it."""
    while getattr(excepthook, "__name__", "") == "_distributed_excepthook":
        excepthook = inspect.getclosurevars(excepthook).nonlocals.get("old_hook")
    return excepthook
