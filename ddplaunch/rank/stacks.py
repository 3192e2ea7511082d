"""Stacks of this process, and what the main thread's says about it."""

import gc
import itertools
import linecache
import operator
import os
import re
import sys
import threading
import traceback
from types import CodeType, FrameType
from typing import NamedTuple

from ..observations import Call, Frame, Stack

OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_ENDINGS = os.path.join(OWN_FOLDER, "rank", "endings.py")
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

LiveStack = list[tuple[FrameType, int]]


class Position(NamedTuple):
    """A frame without its variables. Holding the frame itself would keep its tensors alive after it returns."""

    code: CodeType
    line: int
    instruction: int
    detail: object  # a send's peer, a lock's file, or the script's top frame, whose variables live on anyway

    @property
    def file(self) -> str:
        return self.code.co_filename

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line)


def _detail(frame: FrameType) -> object:
    name, path = frame.f_code.co_name, frame.f_code.co_filename
    if name in ("send", "recv") and path.endswith(_C10D):
        return frame.f_locals.get("src", frame.f_locals.get("dst"))
    if name == "wait" and path.endswith(_LOCK_WAITS[0]):
        return str(getattr(frame.f_locals.get("self"), "lock_file_path", ""))
    return frame if name == "<module>" and frame.f_globals.get("__name__") == "__main__" else None


def positions(stack: LiveStack) -> list[Position]:
    scripts = itertools.takewhile(lambda entry: entry[0].f_code.co_filename != _ENDINGS, stack)  # the rest is our doing
    found = (Position(frame.f_code, line or 0, frame.f_lasti, _detail(frame)) for frame, line in scripts)
    return [position for position in found if not position.file.startswith(OWN_FOLDER)]


def walk(frame: FrameType) -> LiveStack:
    """Outermost first."""
    return list(traceback.walk_stack(frame))[::-1]


def of_threads(only: int | None = None) -> dict[int, list[Position]]:
    # A collection that starts inside _current_frames can deadlock Python 3.11. Chained in C, no other thread
    # gets to run while the collector is off.
    calls = (gc.disable, sys._current_frames, gc.enable if gc.isenabled() else gc.disable)
    frames: dict[int, FrameType] = list(map(operator.methodcaller("__call__"), calls))[1]
    del frames[threading.get_ident()]  # this very frame, which would make a cycle that holds all the others
    return {ident: positions(walk(frame)) for ident, frame in frames.items() if only in (None, ident)}


def is_user_file(path: str) -> bool:
    installed = "site-packages" in path or "dist-packages" in path or "/lib/python3." in path
    return not (installed or path.startswith((_STANDARD_LIBRARY, OWN_FOLDER, "<")))


def frames_at(places: list[tuple[str, int, str]]) -> list[Frame]:
    """From files, lines and functions, outermost first."""
    kept = places if len(places) <= _DEEPEST else places[: _DEEPEST // 2] + places[-_DEEPEST // 2 :]
    return [
        Frame(path, line, function, linecache.getline(path, line).strip()[:200], is_user_file(path))
        for path, line, function in kept
        if not path.startswith(OWN_FOLDER)
    ]


def describe(stack: list[Position]) -> list[Frame]:
    return frames_at([(at.file, at.line, at.code.co_name) for at in stack])


def here() -> list[Frame]:
    return describe(positions(walk(sys._getframe(1))))


def drop_catching_frame(error: BaseException) -> None:
    """Before a bare `raise` in a wrapper of ours, so that the script's traceback does not show it."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next


def all_stacks(threads: dict[int, list[Position]], main: int) -> list[Stack]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    others = [Stack(names.get(ident, "thread"), describe(stack)) for ident, stack in threads.items() if ident != main]
    return [Stack("main", describe(threads.get(main, []))), *(stack for stack in others if stack.frames)][:50]


def _in_any(stack: list[Position], files: tuple[str, ...]) -> bool:
    return any(part in position.file for position in stack for part in files)


def is_debugging(stack: list[Position]) -> bool:
    if stack and re.search(r"(?<![\w.])input\(", stack[-1].source) and os.isatty(0):
        return True
    return any((os.path.basename(position.file), position.code.co_name) in _DEBUGGERS for position in stack)


def is_compiling(stack: list[Position]) -> bool:
    return _in_any(stack, _COMPILERS) and not _in_any(stack, _LOCK_WAITS)


def is_reading_network(stack: list[Position]) -> bool:
    return _in_any(stack[-1:], ("/socket.py", "/ssl.py"))


def awaited_lock_file(stack: list[Position]) -> str:
    return next((position.detail for position in stack if isinstance(position.detail, str)), "")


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
    if not top.file.startswith(_STANDARD_LIBRARY) and ".wait()" in top.source:
        return Call("inside", "wait")
    return None
