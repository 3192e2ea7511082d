"""The probe's own thread: it looks at the rank now and then, and hears the supervisor's questions."""

import _thread
import select
import signal
import sys
import threading
from time import monotonic
from typing import TYPE_CHECKING

from ..protocol import counters
from ..protocol import probe as messages
from . import stacks

if TYPE_CHECKING:
    from .probe import Probe

LOOK_WAIT = 5.0
_LOOK_EVERY = 0.25
_LOOK_WHILE_SAMPLING = 0.36  # longer than a young job's gaps between samples, so that one wake serves both


class ProbeThread:
    def __init__(self, probe: "Probe") -> None:
        self._probe, self._connection = probe, probe.connection
        self.main_thread = threading.get_ident()
        self._retired = False
        self.forget()

    def forget(self) -> None:
        self.looking, self._is_paused = threading.RLock(), False
        self._probe.patcher.imports.probe_thread = 0
        self._counters: list[float] = []
        self._look_at = 0.0

    def start(self) -> None:
        self.main_thread = threading.main_thread().ident or 0
        has_begun = threading.Event()
        # The thread inherits the mask, so signals keep going to the script's threads. It is unknown to `threading`.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(self._run, (has_begun,))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        has_begun.wait(LOOK_WAIT)  # Python 3.14 dumps no stack at a crash while a thread is yet to begin

    def pause(self, *_: object) -> None:
        """While the script closes all descriptors: ours would be reused, and we would then close the script's file."""
        self._is_paused = self.looking.acquire(timeout=LOOK_WAIT)

    def resume(self, *_: object) -> None:
        if self._is_paused:
            self._is_paused = False
            self.looking.release()

    def retire(self) -> None:
        # A thread that is inside torch when the interpreter finalises would abort the process.
        self._retired = True
        self._connection.page.values[counters.FINALISING_SINCE] = monotonic()
        if self.looking.acquire(timeout=LOOK_WAIT):
            self.looking.release()

    def _run(self, has_begun: threading.Event) -> None:
        imports = self._probe.patcher.imports
        imports.probe_thread = threading.get_ident()
        self._connection.page.values[counters.PROBE_THREAD] = threading.get_native_id()
        has_begun.set()
        try:
            while self._take_a_turn():
                pass
        except Exception as error:
            self._connection.degraded(f"its thread: {error!r}")
        imports.probe_thread = 0  # a later thread may get the same number

    def _wait(self) -> bool:
        """Until something is due. True if the supervisor has called, or can be written to again."""
        poller, channel = select.poll(), self._connection.channel
        if channel and (fd := channel.fileno()) >= 0:
            poller.register(fd, select.POLLIN | (select.POLLOUT if channel.backlog else 0))
        due = min(filter(None, (self._look_at, self._probe.time_samples.due, self._probe.profiler.due)), default=0.0)
        return bool(poller.poll(max(due - monotonic(), 0.001) * 1000))

    def _take_a_turn(self) -> bool:
        probe, connection, is_called = self._probe, self._connection, self._wait()
        sys.setprofile(None)  # torch's profiler attaches to every thread, and this one is none of its business
        with self.looking:
            if self._retired:
                return False
            now = monotonic()
            for sampler in (probe.time_samples, probe.profiler):
                connection.safely(sampler.sample_if_due, self.main_thread, now)
                sampler.due *= sampler.due > now  # or it has a fault, and is off
            if not is_called and now < self._look_at - _LOOK_EVERY * 0.6:
                return True
            self._look_at = now + (_LOOK_WHILE_SAMPLING if probe.time_samples.due else _LOOK_EVERY)
            if not (channel := connection.usable_channel()):
                return True
            channel.flush()
            received = channel.receive() if is_called else []
            for task in (probe.cuda.deliver, probe.time_samples.publish, self.count_collectives, self._look):
                connection.safely(task)
            connection.safely(probe.guard.release_what_is_safe)
            for message in received:
                if isinstance(message, messages.DebuggerTurn):
                    probe.debugger.hear(may_prompt=message.may_prompt)
                elif isinstance(message, messages.Question):
                    probe.answers.answer(message, now)
        return not channel.closed or connection.usable_channel() is not channel

    def count_collectives(self) -> None:
        self._connection.page.values[counters.COLLECTIVES] = self._probe.groups.counter()

    def _look(self) -> None:
        activity, endings = self._probe.activity, self._probe.endings
        activity.count_imports_and_batches()
        seen, now = list(self._connection.page.values[: counters.SEEN_WORK]), monotonic()
        before, self._counters = self._counters, seen
        if seen != before:
            activity.moved(now)
        if before and seen[counters.BACKWARDS] != before[counters.BACKWARDS]:  # the supervisor sees that for itself
            self._look_at = max(self._look_at, self._probe.time_samples.due)
        if seen == before or not endings.knows_top_level:
            stack = stacks.of_threads(self.main_thread, others=False)[self.main_thread]
            endings.note_stack(stack)
            activity.sample(stack, now)
