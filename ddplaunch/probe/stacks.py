"""The stacks of this process's threads."""

import gc
import inspect
import itertools
import linecache
import operator
import os
import sys
import threading
import traceback
from types import CodeType, FrameType
from typing import Any

from ..origins import OWN_FOLDER, is_user_file
from ..protocol.frames import Frame, Stack
from .torch_api import signs
from .torch_api.signs import Position

_ENDINGS = os.path.join(OWN_FOLDER, "probe", "postmortem", "endings.py")
_DEEPEST = 100
_current_frames = sys._current_frames  # taken before our hook replaces it

LiveStack = list[tuple[FrameType, int]]
Site = tuple[str, int, str]  # file, line and function


def positions(stack: LiveStack) -> list[Position]:
    scripts = itertools.takewhile(lambda entry: entry[0].f_code.co_filename != _ENDINGS, stack)  # the rest is our doing
    found = (Position(frame.f_code, line or 0, frame.f_lasti, signs.detail_of(frame)) for frame, line in scripts)
    return [position for position in found if not position.file.startswith(OWN_FOLDER)]


def walk(frame: FrameType) -> LiveStack:
    """The stack that ends in this frame, outermost first."""
    return list(traceback.walk_stack(frame))[::-1]


def _innermost_frames() -> dict[int, FrameType]:
    # A collection that starts inside _current_frames can deadlock Python 3.11. Chained in C, no other thread
    # gets to run while the collector is off.
    calls = (gc.disable, _current_frames, gc.enable if gc.isenabled() else gc.disable)
    frames: dict[int, FrameType] = list(map(operator.methodcaller("__call__"), calls))[1]
    del frames[threading.get_ident()]  # this very frame, which would make a cycle that holds all the others
    return frames


def innermost_frame(thread: int) -> FrameType | None:
    """The frame that another thread is in. Let go of it at once, or it keeps its tensors alive."""
    return _innermost_frames().get(thread)


def of_threads(main: int, *, others: bool = True) -> dict[int, list[Position]]:
    """Return each thread's stack. That of torch's thread for a GPU's backward pass is appended to the main one."""
    frames = _innermost_frames()
    stack = positions(walk(frames.pop(main))) if main in frames else []
    if stack and stack[-1].code.co_name == signs.RUN_BACKWARD:
        # Python's own threads all begin in `threading`.
        native = [ident for ident, frame in frames.items() if walk(frame)[0][0].f_code.co_name != "_bootstrap"]
        stack += positions(walk(frames.pop(native[0]))) if len(native) == 1 else []
    return {main: stack} | {ident: positions(walk(frame)) for ident, frame in frames.items() if others}


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Copy a frame's variables. Up to 3.12, Python leaves a copy there, which would keep deleted values alive."""
    left_in_frame = frame.f_locals
    variables = dict(left_in_frame)
    is_held_by_script = sys.getrefcount(left_in_frame) > 3  # 3 are the frame's, ours and this call's
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED and not is_held_by_script:
        left_in_frame.clear()
    return variables


def frames_at(places: list[Site]) -> list[Frame]:
    """The frames for these sites, outermost first and without our own."""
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


def own_frames() -> list[Frame]:
    """The frames of the user's code in this thread's stack, outermost first."""
    stack = walk(sys._getframe(1))
    sites = [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in stack]
    return frames_at([site for site in sites if is_user_file(site[0])])


def call_site() -> list[Site]:
    """The innermost line of the user's code, if there is one. Cheap enough for every step."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return [(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)] if frame else []


def own_line() -> Frame | None:
    return next(iter(frames_at(call_site())), None)


def site_of(code: CodeType, instruction: int) -> Site:
    line = next((line for start, end, line in code.co_lines() if start <= instruction < end), None)
    return code.co_filename, line or 0, code.co_name


def all_stacks(threads: dict[int, list[Position]], main: int) -> list[Stack]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    others = [Stack(names.get(ident, "thread"), describe(stack)) for ident, stack in threads.items() if ident != main]
    return [Stack("main", describe(threads.get(main, []))), *(stack for stack in others if stack.frames)][:50]
