"""Records how the script ends: its exception or its exit line."""

import opcode
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable
from time import monotonic
from types import FrameType

from ...origins import OWN_FOLDER
from ...protocol.nan_origin import Origin
from ...protocol.observations import Ending
from .. import stacks
from ..debugger import Debugger
from ..probe import Probe
from ..torch_api import private, signs
from .bad_data import LoaderFailures
from .crash_causes import CrashCauses
from .last_words import muted_lines
from .variables import chain_of, non_finite_values, unused_parameters

_LONGEST_TRACEBACK, _LONGEST_CHAIN = 20_000, 50


class Endings:
    """Records how the script ends. Exit hooks enter on the script's threads, and the probe's thread also looks."""

    def __init__(
        self,
        probe: Probe,
        failures: LoaderFailures,
        find_nan_origin: Callable[[stacks.LiveStack], Origin | None],
        causes: CrashCauses,
        debugger: Debugger,
    ) -> None:
        self._connection, self._shield, self._gate = probe.connection, probe.shield, probe.gate
        self._failures, self._find_nan_origin, self._debugger = failures, find_nan_origin, debugger
        self._causes = causes
        self.on_ending: Callable[[Ending], None] = lambda ending: None
        self.on_hard_exit: Callable[[Ending], None] = lambda ending: None
        self._requested: Ending | None = None
        self._handled: BaseException | None = None  # the uncaught exception whose hook asked to exit
        self._top_level: FrameType | None = None
        self._top_line_at_request = 0
        self._over = self.has_failed = False

    def note_stack(self, stack: list[signs.Position]) -> None:
        """Keep the script's top frame: once the script has run to its end, it alone still knows the last line."""
        if not self._over and not self._connection.is_child:
            self._top_level = next((at.detail for at in stack if isinstance(at.detail, FrameType)), self._top_level)

    def find_top_level(self) -> None:
        """Look for the script's top frame from the probe's thread, unless it is known."""
        if self._top_level is None and not (self._over or self._connection.is_child):
            main_thread = threading.main_thread().ident or 0
            self.note_stack(stacks.of_threads(main_thread, others=False)[main_thread])

    def quit_called(self, _quitter: object, code: object = None) -> None:
        self.exit_called(code)

    def exit_called(self, code: object = None) -> None:
        if self._connection.channel and threading.current_thread() is threading.main_thread():
            self._handled = _uncaught_exception()
            self.note_stack(stacks.positions(stacks.walk(sys._getframe())))
            self._top_line_at_request = self._top_level.f_lineno if self._top_level else 0
            self._requested = self._describe_exit(
                code, stacks.walk(sys._getframe()), self._handled or sys.exc_info()[1]
            )

    def hard_exit_called(self, status: int) -> None:
        """Report `os._exit`, without touching CUDA or NCCL: it is the last resort of a script in which they hang."""
        if self._connection.channel and not self._over:
            self._over = True
            frames = stacks.describe(stacks.positions(stacks.walk(sys._getframe())))
            self.on_hard_exit(Ending("exit", status & 0xFF, frames=frames, at=monotonic()))

    def interpreter_leaving(self) -> None:
        if not self._connection.channel or self._over:
            return
        error = _uncaught_exception()
        if error is not None and error is not self._handled:
            ending = self.describe_exception(error)
            ending.may_be_handled = _has_own_excepthook()
            self._finish_by(error, ending)
        elif self._requested and not self._has_gone_on():
            self.finish(self._requested)
        else:
            stack = [(self._top_level, self._top_level.f_lineno)] if self._top_level else []
            ending = self._describe_exit(None, stack, None)
            ending.how = "returned"
            self.finish(ending)

    def _has_gone_on(self) -> bool:
        """Whether the script has caught its call of `exit`. A `finally` block ends by raising again."""
        top = self._top_level
        if top is None or self._handled or top.f_lineno == self._top_line_at_request:
            return False
        return opcode.opname[top.f_code.co_code[top.f_lasti]] != "RERAISE"

    def child_finished(self, error: BaseException | None) -> None:
        if isinstance(error, SystemExit):
            ending, cause = self._requested or self.describe_exception(error), error.__context__
            if cause and ending.code:  # this is how a worker of mp.spawn exits after an exception
                self._finish_by(cause, ending)
            else:
                self.finish(ending)
        elif error:
            self._finish_by(error, self.describe_exception(error))
        else:
            self.finish(Ending("returned", at=monotonic()))

    def _finish_by(self, error: BaseException, ending: Ending) -> None:
        is_users_wish = isinstance(error, KeyboardInterrupt) or type(error).__name__ == "BdbQuit"
        is_debugged = self._debugger.is_on and error.__traceback__ is not None and not is_users_wish
        if is_debugged:  # ask before finishing, so that the verdict waits
            self._debugger.ask_for_turn(ending.traceback)
        self.finish(ending)
        if is_debugged:
            self._debugger.post_mortem(error)

    def finish(self, ending: Ending) -> None:
        self._over, self._top_level = True, None
        self.has_failed = bool(ending.code) and not ending.may_be_handled
        self.on_ending(ending)

    def _describe_exit(self, code: object, stack: stacks.LiveStack, handled: BaseException | None) -> Ending:
        number = code & 0xFF if isinstance(code, int) else int(code is not None)
        ending = self.describe_exception(handled) if handled and number else Ending("exit", at=monotonic())
        if handled and ending.how == "raised":
            ending.exception, ending.raised_in = type(handled).__name__, ending.frames
        ending.how, ending.code = "exit", number
        frames = stacks.describe(stacks.positions(stack))
        if any(frame.user for frame in frames):
            ending.frames, ending.non_finite = frames, non_finite_values(stack, self._gate, wait=bool(number))
            ending.muted = muted_lines(stack)
            if ending.non_finite:
                ending.nan_origin = self._shield.safely(self._find_nan_origin, stack)
        if isinstance(code, str):
            ending.headline = code[:500]
        return ending

    def describe_exception(self, error: BaseException, *, in_flight: bool = False) -> Ending:
        stack = list(traceback.walk_tb(error.__traceback__))
        if isinstance(error, SystemExit):
            return self._describe_exit(error.code, stack, None)
        summary = _summary_of(error)
        text = "".join(summary.format())
        lines = [line for line in summary.format_exception_only() if not line.startswith(" ")]
        ending = Ending("raised", 1, "".join(lines).strip()[:2000], text[-_LONGEST_TRACEBACK:], at=monotonic())
        ending.frames = stacks.describe(stacks.positions(stack))
        if not in_flight:
            ending.muted = muted_lines(stack)
            ending.non_finite = non_finite_values(stack, self._gate, wait=False)
            if ending.frames and ending.frames[-1].user and re.search(r"\b(raise|assert)\b", ending.frames[-1].code):
                ending.nan_origin = self._shield.safely(self._find_nan_origin, stack)
            ending.unused_parameters = unused_parameters(text, error)
            ending.causes = self._causes.of(error)
            ending.bad_data = next(filter(None, map(self._failures.behind, chain_of(error))), None)
        return ending


def _uncaught_exception() -> BaseException | None:
    """pytest, embedded consoles and C extensions set `sys.last_value` too, for exceptions that ended nothing."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is None or error.__traceback__ is None:
        return error if isinstance(error, SyntaxError) and error.filename == os.path.abspath(sys.argv[0]) else None
    top = error.__traceback__.tb_frame
    is_script = top.f_code.co_name == "<module>" and top.f_globals.get("__name__") == "__main__"
    return error if top.f_back is None and (is_script or top.f_code.co_name == "_run_module_as_main") else None


def _has_own_excepthook() -> bool:
    return private.hook_behind_torchs(getattr(sys, "excepthook", None)) is not sys.__excepthook__


def _summary_of(error: BaseException) -> traceback.TracebackException:
    """Summarise the error without our own frames, and with no more of a long chain of causes than can be shown."""
    summary = traceback.TracebackException.from_exception(error)
    waiting = [summary]
    for link in waiting:
        link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(OWN_FOLDER)]
        if len(waiting) >= _LONGEST_CHAIN:
            link.__cause__ = link.__context__ = None
        waiting += filter(None, (link.__cause__, link.__context__))
    return summary
