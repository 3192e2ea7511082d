"""Exceptions that the script catches. One rank's is often why the others wait, and nothing else tells of it.

From Python 3.12 all are seen. Before that, only those that pass through a hook of ours, or that the script logs.
"""

import functools
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import replace
from types import CodeType
from typing import Any

from ..origins import is_user_file
from ..protocol import counters
from ..protocol.frames import Frame
from ..protocol.observations import Caught
from ..protocol.probe import CaughtSeen, LeftTraining
from . import stacks
from .connection import Connection
from .shield import Shield

_MOST_PLACES, _MOST_FRAMES = 8, 8
_TOOL = 4  # one of the two numbers that sys.monitoring does not set aside
_EVENTS_A_STEP, _EVENTS_TO_BEGIN = 100, 100_000  # beyond these, looking would slow the script


class CaughtWatch:
    """The latest exceptions that the script has caught. Any thread may enter; only the main thread's are kept."""

    def __init__(self, connection: Connection, shield: Shield) -> None:
        self._connection, self._shield = connection, shield
        self._caught: dict[tuple[str, stacks.Site], Caught] = {}
        self._events, self._passes = 0, (0.0, 0.0)
        self._seen_in_this_step = set[tuple[str, stacks.Site]]()
        self._is_monitoring = False

    @property
    def latest(self) -> Caught | None:
        return next(reversed(self._caught.values()), None)

    def training_begins(self, _: Any) -> None:
        if sys.version_info >= (3, 12) and sys.monitoring.get_tool(_TOOL) is None:
            monitoring, event = sys.monitoring, sys.monitoring.events.EXCEPTION_HANDLED
            monitoring.use_tool_id(_TOOL, "ddplaunch")
            monitoring.register_callback(_TOOL, event, functools.partial(self._shield.safely, self._handler_entered))
            monitoring.set_events(_TOOL, event)
            self._is_monitoring = True

    def stop_monitoring(self) -> None:
        if sys.version_info >= (3, 12) and self._is_monitoring:
            sys.monitoring.set_events(_TOOL, 0)
            sys.monitoring.free_tool_id(_TOOL)
        self._is_monitoring = False

    def _handler_entered(self, code: CodeType, _: int, error: BaseException) -> None:
        self._events += 1
        if self._events > _EVENTS_TO_BEGIN + _EVENTS_A_STEP * self._connection.page.values[counters.BACKWARDS]:
            self.stop_monitoring()
        elif is_user_file(code.co_filename):
            self._note(error)

    def record_handled_exception(self, *_: Any, **__: Any) -> None:
        error = sys.exc_info()[1]
        if error and error.__traceback__ and is_user_file(error.__traceback__.tb_frame.f_code.co_filename):
            self._note(error)

    def passed(self, error: BaseException, *_: Any, **__: Any) -> None:
        """An exception passes through a hook, on its way to whoever may catch it."""
        self._note(error, callers=stacks.walk(sys._getframe()))

    def passed_backward(self, error: BaseException, *_: Any, accumulate_grad: bool = False, **__: Any) -> None:
        self._note(error, callers=stacks.walk(sys._getframe()), steps_back=accumulate_grad)

    def _note(self, error: BaseException, callers: Sequence[tuple[Any, int]] = (), steps_back: int = 0) -> None:
        name, values = type(error).__name__, self._connection.page.values
        is_main_thread = threading.current_thread() is threading.main_thread()
        if not (_is_an_error(name) and self._connection.channel and is_main_thread):
            return
        stack = [*callers, *traceback.walk_tb(error.__traceback__)]
        sites = [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in stack]
        own = [site for site in sites if is_user_file(site[0])][-_MOST_FRAMES:]
        if (passes := (values[counters.FORWARDS], values[counters.BACKWARDS])) != self._passes:
            self._passes, self._seen_in_this_step = passes, set()
        if not own or (key := (name, own[-1])) in self._seen_in_this_step:
            return
        self._seen_in_this_step.add(key)
        step, earlier = int(passes[1]) - steps_back, self._caught.pop(key, None)
        if earlier and earlier.is_routine:
            self._caught[key] = earlier
            return
        caught = Caught(_headline(error), stacks.frames_at(own), step, int(passes[0]), int(passes[1]), bool(callers))
        self._caught[key] = replace(caught, count=earlier.count + 1) if earlier else caught
        self._caught = dict(list(self._caught.items())[-_MOST_PLACES:])
        self._connection.send(CaughtSeen(list(self._caught.values())))  # now, because gloo may abort this rank

    def script_ended(self, backward: list[Frame]) -> None:
        """The script has ended with code 0. `backward` is where it has trained."""
        self.stop_monitoring()
        steps = int(self._connection.page.values[counters.BACKWARDS])
        for caught in reversed(self._caught.values()):
            if caught.backwards == steps and caught.count == 1 and _has_left_training(caught, backward):
                self._connection.send(LeftTraining(caught.headline, caught.frames[-1], caught.step))
                return


def _is_an_error(name: str) -> bool:
    """Return False for StopIteration, EOFError, KeyboardInterrupt, EarlyStop and others meant to end a loop."""
    return (name.endswith("Error") and name != "EOFError") or name in ("Exception", "BaseException")


def _headline(error: BaseException) -> str:
    """Return the error's type and message, without calling `str(error)`, which may be the script's own code."""
    words = [
        repr(word) if isinstance(error, KeyError) else str(word) for word in error.args if type(word) in (str, int)
    ]
    if isinstance(error, OSError) and type(error.filename) is str:
        words.append(error.filename)
    return ": ".join([type(error).__name__, *words])[:500]


def _has_left_training(caught: Caught, backward: list[Frame]) -> bool:
    """Whether the exception ended a function that trained, or came from its loop, above the line that trains."""
    trained_at = {(frame.file, frame.function): frame.line for frame in backward}
    catcher, *ended = caught.frames
    is_in_the_loop = catcher.line <= trained_at.get((catcher.file, catcher.function), 0)
    return caught.is_from_a_pass or is_in_the_loop or any((frame.file, frame.function) in trained_at for frame in ended)
