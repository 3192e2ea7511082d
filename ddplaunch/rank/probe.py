"""The probe: puts the watchers together, runs their thread, and answers the supervisor."""

import _thread
import atexit
import os
import select
import signal
import sys
import threading
import time
from typing import Any

from ..observations import Ending, Evidence
from . import pace, pulse, stacks
from .activity import Activity
from .checkpoints import Checkpoints
from .children import Children
from .cuda import Cuda
from .endings import Endings
from .groups import Groups
from .link import Link
from .muted import MutedOutput
from .nan import NanWatch
from .overwrites import OverwriteGuard
from .phase import Phase
from .settings import Settings
from .skip import UpdateSkipper
from .steps import Steps
from .weights import Weights

_WAIT_SHARE_SAMPLES = 60
_LAST_LOSSES_WAIT = 2.0


class Probe:
    def __init__(self, settings: Settings) -> None:
        self.link = link = Link(settings)
        self._cuda = Cuda(link)
        self._muted = MutedOutput()
        self._nan = NanWatch(link, self._cuda, Weights(link))
        self._guard = OverwriteGuard(link, self._nan)
        self._steps = Steps(link, self._nan, self._muted)
        self._groups = Groups(link, self._cuda, self._wake_child, self._tell_of_handled)
        self._endings = Endings(link, self._cuda, self._muted, self._script_ended)
        self._checkpoints = Checkpoints(link, self._guard)
        self._activity = Activity(link)
        Children(link, self._endings, self._wake_child)
        if settings.on_nan == "skip":
            UpdateSkipper(link, self._cuda, self._nan)
        self._looking = threading.RLock()
        self._retired = False
        self._main_thread = threading.get_ident()
        self._counters: list[float] = []
        self._wait_samples = 0
        self._pace = pace.Pace()
        os.register_at_fork(after_in_child=self._forked)
        atexit.register(self._retire)  # the first to be registered, so the last to run

    def start(self) -> None:
        self._guard.script_begins()
        self.link.is_child = self.link.settings.role == "child"
        if not self.link.is_child:
            self._wake(self.link.settings.rank)
            self.link.on_import("torch", self._cuda.make_own_device_current)
            self.link.on_import("torch.version", lambda _: self.link.send("importing_torch"))

    def _wake_child(self, rank: int) -> None:
        if self.link.is_child and not self.link.channel:
            self._wake(rank)

    def _wake(self, rank: int) -> None:
        self.link.connect(rank)
        self._main_thread = threading.main_thread().ident or 0
        # The thread inherits the mask, so signals keep going to the script's threads. It is unknown to `threading`.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(self._run, ())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _forked(self) -> None:
        self.link.forked()
        self._looking = threading.RLock()
        watchers = self._cuda, self._nan, self._steps, self._groups, self._endings, self._guard, self._checkpoints
        for watcher in watchers:
            watcher.forget()

    def _retire(self) -> None:
        # A thread that is inside torch when the interpreter finalises would abort the process.
        self._retired = True
        self.link.pulse.values[pulse.FINALISING_SINCE] = time.monotonic()
        if self._looking.acquire(timeout=5):
            self._looking.release()

    def _run(self) -> None:
        self.link.imports.probe_thread = threading.get_ident()
        self.link.pulse.values[pulse.PROBE_THREAD] = threading.get_native_id()
        try:
            self._watch_and_answer()
        finally:
            self.link.imports.probe_thread = 0  # a later thread may get the same number

    def _watch_and_answer(self) -> None:
        channel = self.link.channel
        assert channel
        poller = select.poll()
        poller.register(channel, select.POLLIN)
        while not channel.closed:
            poller.poll(pace.milliseconds_to_next_tick(time.monotonic()))
            sys.setprofile(None)  # torch's profiler attaches to every thread, and this one is none of its business
            with self._looking:
                if self._retired:
                    return
                self.link.safely(self._note_pace)
                self.link.safely(self._count_collectives)
                self.link.safely(self._look)
                for question in {message["ask"] for message in channel.receive()}:
                    self.link.safely(self._send_stacks if question == "stacks" else self._send_evidence)

    def _note_pace(self) -> None:
        self._cuda.deliver()
        if self._cuda.is_read_from:
            self.link.pulse.values[pulse.ON_GPU] = 1
            self._pace.note(self.link.pulse, self._nan.device_position, time.monotonic())

    def _count_collectives(self) -> None:
        values = self.link.pulse.values
        values[pulse.COLLECTIVES], waiting = self._groups.counters()
        if values[pulse.BACKWARDS] > 1:
            self._wait_samples = min(self._wait_samples + 1, _WAIT_SHARE_SAMPLES)
            values[pulse.WAIT_SHARE] += (waiting - values[pulse.WAIT_SHARE]) / self._wait_samples

    def _look(self) -> None:
        self._muted.notice_muting()
        self._activity.count_imports_and_batches()
        counters, now = list(self.link.pulse.values[: pulse.SEEN_WORK]), time.monotonic()
        moved, self._counters = counters != self._counters, counters
        if moved:
            self._activity.moved(now)
        if not moved or not self._endings.knows_top_level:
            stack = stacks.of_threads(self._main_thread, others=False)[self._main_thread]
            self._endings.note_stack(stack)
            self._activity.sample(stack, now)

    def _send_stacks(self) -> None:
        self.link.send("stacks", stacks=stacks.all_stacks(stacks.of_threads(self._main_thread), self._main_thread))

    def _send_evidence(self) -> None:
        now, threads, in_flight = time.monotonic(), stacks.of_threads(self._main_thread), self._exception_in_flight()
        main = threads[self._main_thread]
        self._activity.sample(main, now)
        evidence = Evidence(
            stacks=stacks.all_stacks(threads, self._main_thread),
            call=stacks.blocking_call(main),
            in_flight=in_flight,
            still=self._activity.still(now),
            busy=self._activity.is_busy(now),
            lock_file=stacks.awaited_lock_file(main),
        )
        self._tell(evidence)

    def _exception_in_flight(self) -> Ending | None:
        handled: Any = sys._current_exceptions().get(self._main_thread)  # type: ignore[attr-defined,unused-ignore]
        handled = handled[1] if isinstance(handled, tuple) else handled
        return None if handled is None else self._endings.describe_exception(handled, in_flight=True)

    def _tell_of_handled(self, error: BaseException | None) -> None:
        """gloo aborts a rank whose clean-up calls a collective that the others do not, so its exception goes ahead."""
        if self.link.channel:
            in_flight = None if error is None else self._endings.describe_exception(error, in_flight=True)
            self.link.send("handling", in_flight=in_flight, backwards=self.link.pulse.values[pulse.BACKWARDS])

    def _tell(self, evidence: Evidence) -> None:
        self.link.safely(self._groups.add_to, evidence, self._steps.only_site())
        turns, progress = list(self._steps.turns.values()), sum(self.link.pulse.values[pulse.PROGRESS])
        self.link.send("evidence", evidence=evidence, turns=turns, progress=progress)

    def _script_ended(self, ending: Ending) -> None:
        self.link.pulse.values[pulse.OWN_WORK] += 1
        if not ending.code:
            self._groups.let_gloo_finish()
            if self._cuda.drain(_LAST_LOSSES_WAIT) and self._nan.finding:
                self._nan.check_weights()
        self.link.send("ending", ending=ending)
        if self._groups.world:
            with self._looking:
                self._count_collectives()
                self._tell(Evidence())

    def beat(self) -> None:
        self.link.pulse.values[pulse.BEATS] += 1

    def report(self, metrics: dict[str, Any]) -> None:
        self.beat()
        for name, value in metrics.items():
            self.link.safely(self._nan.reported, name, value)

    def voted(self, finite: bool) -> None:
        self.link.safely(self._nan.count, "votes", bad=not finite)

    def phase(self, name: str, limit: float | None) -> Phase:
        return Phase(self.link.pulse, name, limit)
