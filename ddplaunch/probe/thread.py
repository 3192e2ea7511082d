"""The probe's own thread: it looks at the rank now and then, and hears the supervisor's messages."""

import _thread
import select
import signal
import sys
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

from ..protocol import counters
from .connection import Connection
from .importhook import ImportHook
from .shield import Callback, Shield, transparent

INSPECTION_WAIT = 5.0
_LOOK_EVERY = 0.25
_LOOK_LATER_EVERY, _LATER = 1.0, 60.0  # slower while steps go on, which the supervisor sees for itself


class PeriodicSampler(Protocol):
    due: float  # 0 while it needs no wake of its own

    def sample_if_due(self, main_thread: int, now: float) -> None: ...


class ProbeThread:
    """Runs samplers, chores and message handlers on the probe's thread. They must not wait for the script.

    The script's threads call `start`, `pause`, `resume` and `retire`, and take `inspection_lock` to hold it off.
    """

    def __init__(self, connection: Connection, shield: Shield, imports: ImportHook) -> None:
        self._connection, self._shield, self._imports = connection, shield, imports
        self.samplers: list[PeriodicSampler] = []
        self.chores: list[Callable[[], object]] = []  # run at each look
        self.handlers: dict[type, Callback] = {}  # by the type of message
        self.main_thread = threading.get_ident()
        self.inspection_lock = threading.RLock()  # held while this thread looks at the rank
        self._is_retired = self._is_paused = False
        self._began = self._look_at = self._steps_then = 0.0
        imports.probe_thread = 0

    def start(self) -> None:
        self.main_thread, self._began = threading.main_thread().ident or 0, monotonic()
        has_begun = threading.Event()
        # The thread inherits the mask, so signals keep going to the script's threads. It is unknown to `threading`.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(self._run, (has_begun,))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        has_begun.wait(INSPECTION_WAIT)  # Python 3.14 dumps no stack at a crash while a thread is yet to begin

    def pause(self, *_: object) -> None:
        """Hold this thread while the script closes all descriptors, or we might close a file that reuses our number."""
        self._is_paused = self.inspection_lock.acquire(timeout=INSPECTION_WAIT)

    def resume(self, *_: object) -> None:
        if self._is_paused:
            self._is_paused = False
            self.inspection_lock.release()

    def retire(self) -> None:
        """Stop the thread: if it were inside torch when the interpreter finalises, it would abort the process."""
        self._is_retired = True
        self._connection.page.values[counters.FINALISING_SINCE] = monotonic()
        if self.inspection_lock.acquire(timeout=INSPECTION_WAIT):
            self.inspection_lock.release()

    @transparent
    def frames_without_own(self, original: Callback) -> dict[int, Any]:
        """Stand in for `sys._current_frames`, whose callers expect only threads that `threading` knows."""
        frames: dict[int, Any] = original() | {threading.get_ident(): sys._getframe(2)}
        frames.pop(self._imports.probe_thread, None)
        return frames

    def _run(self, has_begun: threading.Event) -> None:
        self._imports.probe_thread = threading.get_ident()
        self._connection.page.values[counters.PROBE_THREAD] = threading.get_native_id()
        has_begun.set()
        try:
            while self._take_a_turn():
                pass
        except Exception as error:
            self._connection.degraded(f"its thread: {error!r}")
        self._imports.probe_thread = 0  # a later thread may get the same number

    def _wait(self) -> bool:
        """Wait until something is due. True if the supervisor has called, or can be written to again."""
        poller, channel = select.poll(), self._connection.channel
        if channel and (fd := channel.fileno()) >= 0:
            poller.register(fd, select.POLLIN | (select.POLLOUT if channel.backlog else 0))
        due = min([self._look_at, *(sampler.due for sampler in self.samplers if sampler.due)])
        return bool(poller.poll(max(due - monotonic(), 0.001) * 1000))

    def _take_a_turn(self) -> bool:
        connection, is_called = self._connection, self._wait()
        sys.setprofile(None)  # torch's profiler attaches to every thread, and this one is none of its business
        with self.inspection_lock:
            if self._is_retired:
                return False
            now = monotonic()
            for sampler in self.samplers:
                self._shield.safely(sampler.sample_if_due, self.main_thread, now)
                if sampler.due <= now:  # it has raised; stop waking for it
                    sampler.due = 0.0
            if not is_called and now < self._look_at - _LOOK_EVERY / 2:  # a look that is nearly due saves a wake
                return True
            steps = connection.page.values[counters.BACKWARDS]
            is_training_steadily = steps != self._steps_then and now - self._began > _LATER
            self._look_at = now + (_LOOK_LATER_EVERY if is_training_steadily else _LOOK_EVERY)
            self._steps_then = steps
            if not (channel := connection.usable_channel()):
                return True
            channel.flush()
            received = channel.receive() if is_called else []
            for chore in self.chores:
                self._shield.safely(chore)
            for message in received:
                if handler := self.handlers.get(type(message)):  # the supervisor warns of an unreadable one
                    self._shield.safely(handler, message)
        return not channel.closed or connection.usable_channel() is not channel
