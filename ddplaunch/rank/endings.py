"""Records how the script ends: its exception or its exit line."""

import builtins
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType

from ..observations import Ending
from . import stacks, system_exit
from .cuda import Cuda
from .link import Link
from .muted import MutedOutput
from .variables import non_finite_values, unused_parameters

_LONGEST_TRACEBACK = 20_000


class Endings:
    def __init__(self, link: Link, cuda: Cuda, muted: MutedOutput, script_ended: Callable[[Ending], None]) -> None:
        self._link, self._cuda, self._muted, self._script_ended = link, cuda, muted, script_ended
        self.forget()
        link.wrap(sys, "exit", before=self._exit_called)
        link.wrap(type(builtins.exit), "__call__", before=self._quit_called)
        link.wrap(os, "_exit", before=self._hard_exit_called)
        link.safely(system_exit.watch, functools.partial(link.safely, self._exit_raised))
        # The interpreter calls this first when the script is over. Unlike sys.excepthook, scripts leave it alone.
        link.wrap(threading, "_shutdown", before=self._interpreter_leaving)
        if sys.version_info < (3, 11):  # where a wrapper cannot take its frame out of a passing traceback
            sys.excepthook = _print_without_our_frames

    def forget(self) -> None:
        self._requested: Ending | None = None
        self._top_level: FrameType | None = None
        self._over = False

    def note_stack(self, stack: list[stacks.Position]) -> None:
        """Keep the script's top frame: once the script has run to its end, it alone still knows the last line."""
        if not self._over and not self._link.is_child:
            self._top_level = next((at.detail for at in stack if isinstance(at.detail, FrameType)), self._top_level)

    @property
    def knows_top_level(self) -> bool:
        return self._top_level is not None or self._link.is_child

    def _quit_called(self, _quitter: object, code: object = None) -> None:
        self._exit_called(code)

    def _exit_called(self, code: object = None) -> None:
        if self._link.channel and threading.current_thread() is threading.main_thread():
            self._requested = self._describe_exit(code, stacks.walk(sys._getframe()), sys.exc_info()[1])

    def _exit_raised(self, error: SystemExit) -> None:
        stack = system_exit.stack_of(error) if self._link.channel else []
        requested, raised = self._requested.frames if self._requested else [], stacks.describe(stacks.positions(stack))
        if raised and not (requested and requested[-1] in raised):  # otherwise it came of that call to exit
            self._requested = self._describe_exit(error.code, stack, error.__context__)

    def _hard_exit_called(self, status: int) -> None:
        if self._link.channel and not self._over:
            self.finish(self._describe_exit(status, stacks.walk(sys._getframe()), sys.exc_info()[1]))

    def _interpreter_leaving(self) -> None:
        if not self._link.channel or self._over:
            return
        error = getattr(sys, "last_value", None)
        if error is not None and _ended_the_script(error):
            self.finish(self.describe_exception(error))
        elif self._requested:
            self.finish(self._requested)
        else:
            stack = [(self._top_level, self._top_level.f_lineno)] if self._top_level else []
            ending = self._describe_exit(None, stack, None)
            ending.how = "returned"
            self.finish(ending)

    def child_finished(self, error: BaseException | None) -> None:
        if isinstance(error, SystemExit):
            self.finish(self._requested or self.describe_exception(error))
        else:
            self.finish(self.describe_exception(error) if error else Ending("returned", at=time.monotonic()))

    def finish(self, ending: Ending) -> None:
        self._over, self._top_level = True, None
        self._script_ended(ending)

    def _describe_exit(self, code: object, stack: stacks.LiveStack, handled: BaseException | None) -> Ending:
        number = code & 0xFF if isinstance(code, int) else int(code is not None)
        ending = self.describe_exception(handled) if handled and number else Ending("exit", at=time.monotonic())
        ending.how, ending.code, ending.muted = "exit", number, self._muted.lines()
        frames = stacks.describe(stacks.positions(stack))
        if any(frame.user for frame in frames):
            ending.frames, ending.non_finite = frames, non_finite_values(stack, self._cuda, wait=bool(number))
        if isinstance(code, str):
            ending.headline = code[:500]
        return ending

    def describe_exception(self, error: BaseException, *, in_flight: bool = False) -> Ending:
        stack = list(traceback.walk_tb(error.__traceback__))
        if isinstance(error, SystemExit):
            return self._describe_exit(error.code, stack, None)
        summary = _without_our_frames(traceback.TracebackException.from_exception(error))
        text = "".join(summary.format())
        lines = [line for line in summary.format_exception_only() if not line.startswith(" ")]
        ending = Ending("raised", 1, "".join(lines).strip()[:2000], text[-_LONGEST_TRACEBACK:], at=time.monotonic())
        ending.frames, ending.muted = stacks.describe(stacks.positions(stack)), self._muted.lines()
        if not in_flight:
            ending.non_finite = non_finite_values(stack, self._cuda, wait=False)
            ending.unused_parameters = unused_parameters(text, error)
        return ending


def _ended_the_script(error: BaseException) -> bool:
    """pytest, embedded consoles and C extensions set `sys.last_value` too, for exceptions that ended nothing."""
    if error.__traceback__ is None:
        return isinstance(error, SyntaxError) and error.filename == os.path.abspath(sys.argv[0])
    return system_exit.is_of_the_script(error.__traceback__)


def _without_our_frames(summary: traceback.TracebackException) -> traceback.TracebackException:
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(stacks.OWN_FOLDER)]
    for earlier in (summary.__cause__, summary.__context__):
        if earlier:
            _without_our_frames(earlier)
    return summary


def _print_without_our_frames(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    sys.stderr.write("".join(_without_our_frames(traceback.TracebackException(kind, error, trace)).format()))
