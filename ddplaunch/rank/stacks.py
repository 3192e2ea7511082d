"""Stacks of this process, and what the main thread's says about it."""

import gc
import linecache
import operator
import os
import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType

from ..observations import Call, Frame, Stack

OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_DEEPEST = 100

_C10D = "torch/distributed/distributed_c10d.py"
_CALL_KINDS = {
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
    *("triton/compiler/", "triton/runtime/autotuner.py", "torch/utils/cpp_extension.py"),
)
_LOCK_WAITS = ("torch/utils/file_baton.py", "/filelock/")

Position = tuple[FrameType, int]


def is_user_file(path: str) -> bool:
    installed = "site-packages" in path or "dist-packages" in path or "/lib/python3." in path
    return not (installed or path.startswith((_STANDARD_LIBRARY, OWN_FOLDER, "<")))


def describe(positions: Iterable[Position]) -> list[Frame]:
    frames = []
    for frame, line in positions:
        path = frame.f_code.co_filename
        if not path.startswith(OWN_FOLDER):
            code = linecache.getline(path, line or 0).strip()[:200]
            frames.append(Frame(path, line or 0, frame.f_code.co_name, code, is_user_file(path)))
    return frames if len(frames) <= _DEEPEST else frames[: _DEEPEST // 2] + frames[-_DEEPEST // 2 :]


def walk(frame: FrameType | None) -> list[Position]:
    """Outermost first."""
    return list(traceback.walk_stack(frame))[::-1] if frame else []


def here() -> list[Frame]:
    return describe(walk(sys._getframe()))


def current_frames() -> dict[int, FrameType]:
    # A collection that starts inside _current_frames can deadlock Python 3.11. Chained in C, no other thread
    # gets to run while the collector is off.
    calls = (gc.disable, sys._current_frames, gc.enable if gc.isenabled() else gc.disable)
    frames: dict[int, FrameType] = list(map(operator.methodcaller("__call__"), calls))[1]
    return frames


def all_stacks(frames: dict[int, FrameType], main: int) -> list[Stack]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    others = [Stack(names.get(ident, "thread"), describe(walk(frames[ident]))) for ident in frames if ident != main]
    return [Stack("main", describe(walk(frames.get(main)))), *(stack for stack in others if stack.frames)][:50]


def _in_any(stack: list[Position], files: tuple[str, ...]) -> bool:
    return any(part in frame.f_code.co_filename for frame, _ in stack for part in files)


def is_debugging(stack: list[Position]) -> bool:
    if stack and "input(" in linecache.getline(stack[-1][0].f_code.co_filename, stack[-1][1] or 0):
        return os.isatty(0)
    return any((os.path.basename(frame.f_code.co_filename), frame.f_code.co_name) in _DEBUGGERS for frame, _ in stack)


def is_compiling(stack: list[Position]) -> bool:
    return _in_any(stack, _COMPILERS) and not _in_any(stack, _LOCK_WAITS)


def is_reading_network(stack: list[Position]) -> bool:
    return _in_any(stack[-1:], ("/socket.py", "/ssl.py"))


def awaited_lock_file(stack: list[Position]) -> str:
    for frame, _ in stack:
        if frame.f_code.co_filename.endswith(_LOCK_WAITS[0]):
            return str(getattr(frame.f_locals.get("self"), "lock_file_path", ""))
    return ""


def blocking_call(stack: list[Position]) -> Call | None:
    stack = [position for position in stack if not position[0].f_code.co_filename.startswith(OWN_FOLDER)]
    if not stack:
        return None
    top, line = stack[-1]
    path = top.f_code.co_filename
    if "torch/distributed/" in path:
        calls = [frame for frame, _ in stack if frame.f_code.co_filename.endswith(_C10D)]
        for frame in reversed(calls):
            if kind := _CALL_KINDS.get(frame.f_code.co_name):
                peer = frame.f_locals.get("src", frame.f_locals.get("dst")) if kind == "p2p" else None
                return Call(kind, frame.f_code.co_name, peer if isinstance(peer, int) else None)
        if calls:
            return Call("collective", calls[0].f_code.co_name)
    if _in_any(stack[-2:] if path.endswith("torch/_ops.py") else stack[-1:], _MAY_WAIT_INSIDE):
        return Call("inside", "backward" if "autograd" in path else top.f_code.co_name)
    # Python's own waits have frames in the standard library; one that has none is most likely a torch Work.
    if not path.startswith(_STANDARD_LIBRARY) and ".wait()" in linecache.getline(path, line or 0):
        return Call("inside", "wait")
    return None
