"""`--cpu`: a script that was written for GPUs runs on the CPU and gloo.

Its `torch.device("cuda")` stays what it is, and becomes the CPU wherever a tensor is put on it. torch itself goes on
seeing that there is no GPU, so it takes its own paths for the CPU.
"""

import contextlib
import functools
import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from time import monotonic
from types import SimpleNamespace
from typing import Any

from ...probe.connection import Connection
from ...probe.shield import drop_own_frames, transparent
from ...probe.torch_api import private, recorder
from ..arguments import changing
from . import half_precision
from .branches import Branches

Function = Callable[..., Any]
_MEMORY = 80 << 30
_NAME = "CPU (ddplaunch --cpu)"


def _is_gpu(device: Any) -> bool:
    if isinstance(device, sys.modules["torch"].device):
        return bool(device.type == "cuda")
    return type(device) is int or (isinstance(device, str) and device.partition(":")[0] == "cuda")


def _on_cpu(device: Any) -> Any:
    return "cpu" if _is_gpu(device) else device


def _on_gloo(backend: Any) -> Any:
    return "gloo" if backend is None or "nccl" in str(backend).lower() or "cuda" in str(backend) else backend


def _nothing(_: Any) -> None:
    return None


def _false(_: Any) -> bool:
    return False


with_gloo = changing(backend=_on_gloo, device_id=_nothing, pg_options=_nothing)
without_device_ids = changing(device_ids=_nothing, output_device=_nothing)
with_cpu_device = changing(device=_on_cpu, device_type=_on_cpu, location=_on_cpu)
without_pinning = changing(pin_memory=_false)
not_capturable = changing(
    defaults=lambda defaults: defaults | {"capturable": False} if "capturable" in defaults else defaults
)


def with_cpu_first(original: Function, *_: object) -> Function:
    """Wrap `Module.to`, whose arguments have no names, so that a GPU as its first argument becomes the CPU."""

    @transparent
    @functools.wraps(original)
    def to(module: Any, *args: Any, **kwargs: Any) -> Any:
        return original(module, *map(_on_cpu, args[:1]), *args[1:], **_options_on_cpu(kwargs))

    return to


def with_average(original: Function, *_: object) -> Function:
    """Imitate ReduceOp.AVG and PREMUL_SUM, which gloo lacks, with a sum and a factor."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def reduce(*args: Any, **kwargs: Any) -> Any:
        distributed, given = sys.modules["torch.distributed"], signature.bind(*args, **kwargs).arguments
        operations = distributed.ReduceOp
        operation = given.get("op", operations.SUM)
        if not (operation == operations.AVG or operation == operations.PREMUL_SUM):  # `in` compares the other way round
            return original(*args, **kwargs)
        if work := original(**given | {"op": operations.SUM}):
            work.wait()
        result, size = next(iter(given.values())).data, distributed.get_world_size(given.get("group"))
        if operation == operations.AVG:
            result.div_(size, rounding_mode=None if result.is_floating_point() else "trunc")
        else:
            result.mul_(operation.__getstate__()[1])
        return work

    return reduce


def _options_on_cpu(options: dict[str, Any]) -> dict[str, Any]:
    changed = {name: _on_cpu(value) if name == "device" else value for name, value in options.items()}
    return changed | {"pin_memory": False} if "pin_memory" in changed else changed


class _Inert:
    """Stands in for a CUDA stream, event or device context. On the CPU, work is done when its call returns."""

    cuda_stream = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        self._recorded = monotonic()

    def __enter__(self) -> "_Inert":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def record(self, *_: Any, **__: Any) -> None:
        self._recorded = monotonic()

    def record_event(self, *_: Any) -> "_Inert":
        return _Inert()

    def elapsed_time(self, end: "_Inert") -> float:
        return (end._recorded - self._recorded) * 1000

    def query(self) -> bool:
        return True

    synchronize = wait = wait_stream = wait_event = __exit__


class Cpu:
    """One process's imitated GPUs, shared by all its threads. Nothing is imitated before `torch_imported` is called."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._device = connection, 0
        self.branches = Branches(connection)
        self._mode: Any = contextlib.nullcontext

    def torch_imported(self, torch: Any) -> None:
        branches, products = self.branches, half_precision.products(torch)

        class OnCpu(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
            def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                try:
                    if getattr(function, "__name__", "") == "__get__":
                        branches.attribute_read(getattr(function.__self__, "__name__", ""), sys._getframe(1))
                    elif function in products:
                        return half_precision.in_float32(torch, function, args, kwargs or {})
                    return _call_on_cpu(torch, function, args, kwargs or {})
                except BaseException as error:
                    drop_own_frames(error)
                    raise

        self._mode = OnCpu
        OnCpu().__enter__()
        for name, stand_in in self._cuda_calls(torch).items():
            for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
                if hasattr(module, name):
                    setattr(module, name, _except_for_torch(getattr(module, name), stand_in))
        for name, stand_in in self._accelerator_calls(torch).items():
            if hasattr(getattr(torch, "accelerator", None), name):
                setattr(torch.accelerator, name, _except_for_torch(getattr(torch.accelerator, name), stand_in))
        torch.cuda.Stream = torch.cuda.Event = torch.cuda.device = torch.cuda.stream = _Inert
        if recorder.torch_version() < (2, 6):
            private.register_as_stream_and_event(_Inert)
        torch.distributed.is_nccl_available = _except_for_torch(torch.distributed.is_nccl_available, lambda: True)
        torch.distributed.get_default_backend_for_device = lambda device: "gloo"

    def in_mode(self, original: Function, *_: object) -> Function:
        """Run a function in the CPU mode. torch leaves the mode for a backward pass, and a new thread has none."""

        @transparent
        @functools.wraps(original)
        def run(*args: Any, **kwargs: Any) -> Any:
            with self._mode():
                return original(*args, **kwargs)

        return run

    def _set_device(self, device: Any) -> None:
        self._device = device if type(device) is int else sys.modules["torch"].device(device).index or 0

    def _cuda_calls(self, torch: Any) -> dict[str, Function]:
        def always(value: Any) -> Function:
            return lambda *_, **__: value

        properties = SimpleNamespace(name=_NAME, major=8, minor=0, total_memory=_MEMORY, multi_processor_count=1)
        amounts = [f"{most}memory_{kind}" for most in ("", "max_") for kind in ("allocated", "reserved")]
        actions = ["init", "synchronize", "empty_cache", "ipc_collect", "reset_peak_memory_stats", "set_rng_state"]
        actions += ["reset_max_memory_allocated", "set_per_process_memory_fraction", "set_rng_state_all"]
        return {
            "is_available": always(True),
            "is_bf16_supported": always(True),
            "is_current_stream_capturing": always(False),
            "device_count": lambda: self._connection.settings.gpus or int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
            "set_device": self._set_device,
            "current_device": lambda: self._device,
            "current_stream": _Inert,
            "default_stream": _Inert,
            "get_device_name": always(_NAME),
            "get_device_capability": always((8, 0)),
            "get_device_properties": always(properties),
            "mem_get_info": always((_MEMORY, _MEMORY)),
            "memory_stats": lambda *_: defaultdict(int),
            "memory_summary": always(""),
            "get_rng_state": lambda *_, **__: torch.get_rng_state(),
            "get_rng_state_all": lambda: [torch.get_rng_state()],
            **dict.fromkeys(amounts, always(0)),
            **dict.fromkeys(actions, always(None)),
        }

    def _accelerator_calls(self, torch: Any) -> dict[str, Function]:
        calls = self._cuda_calls(torch)
        return calls | {
            "current_accelerator": lambda *_, **__: torch.device("cuda"),
            "set_device_index": calls["set_device"],
            "set_device_idx": calls["set_device"],
            "current_device_index": calls["current_device"],
        }


def _except_for_torch(original: Function, stand_in: Function) -> Function:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        is_torch = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] == "torch"
        return (original if is_torch else stand_in)(*args, **kwargs)

    return call


def _call_on_cpu(torch: Any, function: Any, args: Any, options: dict[str, Any]) -> Any:
    tensor = private.TensorBase
    if function is torch.device:
        return torch.device("cuda", args[0]) if len(args) == 1 and type(args[0]) is int else function(*args, **options)
    if function is tensor.cuda or function is tensor.pin_memory:
        return args[0]
    if function is tensor.record_stream:
        return None
    if function is tensor.to:
        args = (args[0], *map(_on_cpu, args[1:2]), *args[2:])
    return function(*args, **_options_on_cpu(options))
