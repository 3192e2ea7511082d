"""What a stack says that a thread is doing, by the files and functions of torch and of Python's tools in it."""

import functools
import linecache
import math
import os
import re
import sys
from datetime import timedelta
from types import CodeType, FrameType
from typing import Any, NamedTuple, cast

from ...origins import STANDARD_LIBRARY
from ...protocol.observations import Call, CallKind
from ...protocol.time_split import Use

RUN_BACKWARD = "_engine_run_backward"
_C10D = "torch/distributed/distributed_c10d.py"
_CALL_KINDS: dict[str, CallKind] = {
    "init_process_group": "joining",
    "destroy_process_group": "leaving",
    "send": "p2p",
    "recv": "p2p",
}
_MAY_WAIT_INSIDE = (
    *("torch/autograd/graph.py", "torch/nn/parallel/distributed.py", "torch/distributed/utils.py"),
    *("torch/distributed/fsdp/", "torch/distributed/pipelining/", "torch/distributed/algorithms/"),
    *("torch/distributed/_functional_collectives.py", "torch/distributed/_composable/"),
)
_DEBUGGERS = {
    ("bdb.py", "trace_dispatch"),
    ("pdb.py", "interaction"),
    ("code.py", "interact"),
    ("embed.py", "mainloop"),
    ("pydevd.py", "do_wait_suspend"),
    ("api.py", "wait_for_client"),
    ("debugger.py", "interaction"),
}
_COMPILERS = (
    *("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py", "torch/_inductor/async_compile.py"),
    *("triton/compiler/", "torch/utils/cpp_extension.py"),
)
_DEVICE_WAITS = ("torch/cuda/__init__.py", "torch/cuda/streams.py", "torch/accelerator/__init__.py")
_READS_A_TENSOR = re.compile(r"""\.(item|cpu|tolist)\(\)|\.to\(["']cpu["']\)""")
_SOCKET_READS = {("socket.py", "readinto"), ("ssl.py", "read"), ("ssl.py", "recv"), ("ssl.py", "recv_into")}
_LOCK_WAITS = ("torch/utils/file_baton.py", "/filelock/")

_USES: dict[Use, str] = {
    "saving": r"torch/serialization\.py:save$|distributed/checkpoint/state_dict_saver|safetensors/torch\.py:save",
    "data": r"torch/utils/data/",
    "averaging": r"distributed/distributed_c10d|parallel/distributed\.py:_(distributed_broadcast|sync_\w*buffers)",
    "compute": r"torch/(nn|optim|autograd|amp|_dynamo|_inductor|distributed|cuda)/|torch/(_tensor|functional)",
}


class Position(NamedTuple):
    """A frame without its variables. Holding the frame itself would keep its tensors alive after it returns."""

    code: CodeType
    line: int
    instruction: int
    # A send's peer, a barrier's timeout, a socket's descriptor, a lock's file, or the script's top frame.
    detail: object

    @property
    def file(self) -> str:
        return self.code.co_filename

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line)


def detail_of(frame: FrameType) -> object:
    name, path = frame.f_code.co_name, frame.f_code.co_filename
    if name in ("send", "recv") and path.endswith(_C10D):
        return frame.f_locals.get("src", frame.f_locals.get("dst"))
    if name == "barrier" and path.endswith(_C10D):
        return frame.f_locals.get("timeout")
    if (os.path.basename(path), name) in _SOCKET_READS and path.startswith(STANDARD_LIBRARY):
        reader = frame.f_locals.get("self")
        connection: Any = getattr(reader, "_sock", reader)
        return connection.fileno() if hasattr(connection, "fileno") else None
    if name == "wait" and path.endswith(_LOCK_WAITS[0]):
        return str(getattr(frame.f_locals.get("self"), "lock_file_path", ""))
    return frame if name == "<module>" and frame.f_globals.get("__name__") == "__main__" else None


@functools.lru_cache(maxsize=4096)
def _use_of(code: CodeType) -> Use | None:
    place = f"{code.co_filename}:{code.co_name}"
    return next((use for use, pattern in _USES.items() if re.search(pattern, place)), None)


def use_of_time(stack: list[Position]) -> Use | None:
    """Return the first use in _USES that any frame of the stack shows."""
    shown = {_use_of(position.code) for position in stack}
    return next((use for use in _USES if use in shown), None)


def reads_a_tensor(source: str) -> bool:
    return bool(_READS_A_TENSOR.search(source)) or "float(" in source


def _in_any(stack: list[Position], files: tuple[str, ...]) -> bool:
    return any(part in position.file for position in stack for part in files)


def is_debugging(stack: list[Position]) -> bool:
    if stack and re.search(r"(?<![\w.])input\(", stack[-1].source) and os.isatty(0):
        return True
    return any((os.path.basename(position.file), position.code.co_name) in _DEBUGGERS for position in stack)


def is_compiling(stack: list[Position]) -> bool:
    # Triton's autotuner is on the stack for ordinary launches too.
    is_tuning = any(at.file.endswith("runtime/autotuner.py") and "bench" in at.code.co_name for at in stack)
    return (is_tuning or _in_any(stack, _COMPILERS)) and not _in_any(stack, _LOCK_WAITS)


def socket_being_read(stack: list[Position]) -> int | None:
    is_reading = stack and not stack[-1].file.endswith(_C10D) and isinstance(stack[-1].detail, int)
    return cast(int, stack[-1].detail) if is_reading else None


def awaited_lock_file(stack: list[Position]) -> str:
    return next((position.detail for position in stack if isinstance(position.detail, str)), "")


def timeout_of_call(stack: list[Position]) -> float:
    return next((at.detail.total_seconds() for at in stack if isinstance(at.detail, timedelta)), math.inf)


def blocking_call(stack: list[Position]) -> Call | None:
    if not stack:
        return None
    top = stack[-1]
    if "torch/distributed/" in top.file:
        calls = [position for position in stack if position.file.endswith(_C10D)]
        for call in reversed(calls):
            if kind := _CALL_KINDS.get(call.code.co_name):
                return Call(kind, call.code.co_name, call.detail if isinstance(call.detail, int) else None)
        if calls:
            return Call("collective", calls[0].code.co_name)
    if _in_any(stack[-2:] if top.file.endswith("torch/_ops.py") else stack[-1:], _MAY_WAIT_INSIDE):
        return Call("inside", "backward" if "autograd" in top.file else top.code.co_name)
    # Python's own waits have frames in the standard library; one that has none is most likely a torch Work.
    if not top.file.startswith(STANDARD_LIBRARY) and ".wait()" in top.source:
        return Call("inside", "wait")
    return _device_wait(stack)


def _device_wait(stack: list[Position]) -> Call | None:
    """Recognise a call in which a host that has run ahead waits for its GPU."""
    top, cuda = stack[-1], sys.modules.get("torch.cuda")
    if not getattr(cuda, "_initialized", False):
        return None
    if top.code.co_name == "synchronize" and top.file.endswith(_DEVICE_WAITS):
        return Call("device", "stream" if top.file.endswith("streams.py") else "synchronize")
    is_read = _in_any(stack, ("torch/_tensor_str.py",)) or _READS_A_TENSOR.search(top.source)
    return Call("device", "read") if is_read and "sleep(" not in top.source else None
