"""What the probe tells the supervisor when it is asked, and unasked when the script ends."""

import sys
import threading
from time import monotonic
from typing import TYPE_CHECKING, Any

from ..protocol import counters
from ..protocol import probe as messages
from ..protocol.observations import Ending, Evidence
from . import stacks
from .collectives import Occasion, RecorderReading
from .locals import shown_variables
from .thread import LOOK_WAIT

if TYPE_CHECKING:
    from .probe import Probe

_LAST_LOSSES_WAIT = _LAST_WORDS_WAIT = 2.0
_HARD_EXIT_WAIT = 0.5
_TORCHS_ERRORS = ("RuntimeError: [", "torch.distributed.")  # gloo's begin with its source file


class Answers:
    def __init__(self, probe: "Probe") -> None:
        self._probe, self._connection, self._thread = probe, probe.connection, probe.thread

    def answer(self, question: messages.Question, now: float) -> None:
        match question.topic:
            case "stacks":
                self._connection.safely(self._send_stacks)
            case "locals":
                self._connection.safely(self._send_locals)
            case "evidence" | "full_evidence":
                self._connection.safely(self._send_evidence, question.topic)
            case "history":
                self._connection.safely(self._send_history)
            case "profile":
                self._probe.profiler.begin(question.seconds, now)

    def _send_stacks(self) -> None:
        threads = stacks.of_threads(self._thread.main_thread)
        self._connection.send(messages.StacksAnswer(stacks.all_stacks(threads, self._thread.main_thread)))

    def _send_locals(self) -> None:
        threads = stacks.of_threads(self._thread.main_thread)
        variables = shown_variables(stacks.innermost_frame(self._thread.main_thread))
        self._connection.send(messages.LocalsAnswer(stacks.all_stacks(threads, self._thread.main_thread), variables))

    def _send_evidence(self, topic: messages.Topic) -> None:
        now, threads, in_flight = monotonic(), stacks.of_threads(self._thread.main_thread), self._exception_in_flight()
        main = threads[self._thread.main_thread]
        self._probe.activity.sample(main, now)
        evidence = Evidence(
            stacks=stacks.all_stacks(threads, self._thread.main_thread),
            call=stacks.blocking_call(main),
            shortest_timeout=stacks.timeout_of_call(main),
            in_flight=in_flight,
            still=self._probe.activity.still(now),
            busy=self._probe.activity.is_busy(now),
            lock_file=stacks.awaited_lock_file(main),
            awaited_at_exit=self._probe.children.awaited_at_exit(threads, self._thread.main_thread),
        )
        self._tell(evidence, "stall" if topic == "evidence" else "trouble")

    def _exception_in_flight(self) -> Ending | None:
        handled: Any = sys._current_exceptions().get(self._thread.main_thread)  # type: ignore[attr-defined,unused-ignore]
        handled = handled[1] if isinstance(handled, tuple) else handled
        if handled is None:
            return None
        ending = self._probe.endings.describe_exception(handled, in_flight=True)
        # A library that catches its own exception on the spot, as logging does at a miss in its cache, has not failed.
        return None if len(ending.frames) == 1 and not ending.frames[0].user else ending

    def tell_of_handled(self, error: BaseException | None) -> None:
        """gloo aborts a rank whose clean-up calls a collective that the others do not, so its exception goes ahead."""
        if self._connection.channel:
            in_flight = None if error is None else self._probe.endings.describe_exception(error, in_flight=True)
            self._connection.send(messages.Handling(in_flight, int(self._connection.page.values[counters.BACKWARDS])))

    def _read(self, evidence: Evidence, occasion: Occasion) -> RecorderReading:
        probe = self._probe
        return probe.collectives.add_to(evidence, occasion, probe.steps.only_site(), probe.activity.still_since)

    def _tell(self, evidence: Evidence, occasion: Occasion) -> RecorderReading:
        reading = self._connection.safely(self._read, evidence, occasion)
        progress = sum(self._connection.page.values[counters.PROGRESS])
        topic: messages.Topic = "full_evidence" if occasion == "trouble" else "evidence"
        self._connection.send(messages.EvidenceAnswer(evidence, self._probe.routine.transitions(), progress, topic))
        return reading or RecorderReading()

    def _send_history(self) -> None:
        self._tell_history(self._read(Evidence(), "history"))

    def _tell_history(self, reading: RecorderReading) -> None:
        history = self._probe.log.history(reading.groups, reading.operations)
        history.wrapping = self._probe.ddp.wrapping
        self._connection.send(messages.HistoryAnswer(history))

    def script_ended(self, ending: Ending) -> None:
        self._connection.page.values[counters.OWN_WORK] += 1
        if self._thread.looking.acquire(timeout=LOOK_WAIT):
            self._connection.safely(self._probe.time_samples.publish, is_last=True)
            self._thread.looking.release()
        if not ending.code:
            self._connection.safely(self._probe.routine.end)
            self._connection.safely(self._probe.caught.script_ended, ending, self._probe.steps.usual_backward())
            self._probe.groups.let_gloo_finish()
            if self._probe.cuda.drain(_LAST_LOSSES_WAIT):
                self._connection.safely(self._probe.guard.script_ended)
                self._connection.safely(self._probe.nan.script_ended)
        ending.losses = self._probe.nan.losses if ending.nan_origin else []
        self._connection.send(messages.ScriptEnded(ending))
        self._tell_last_evidence(LOOK_WAIT, may_be_a_victim=ending.headline.startswith(_TORCHS_ERRORS))
        self._connection.flush(_LAST_WORDS_WAIT)

    def _tell_last_evidence(self, limit: float, *, may_be_a_victim: bool = False) -> None:
        if self._probe.groups.world and self._thread.looking.acquire(timeout=limit):
            try:
                self._connection.safely(self._thread.count_collectives)
                reading = self._tell(Evidence(), "exit")
                if may_be_a_victim:
                    self._connection.safely(self._send_history)
                else:
                    self._connection.safely(self._tell_history, reading)
            finally:
                self._thread.looking.release()

    def hard_exit(self, ending: Ending) -> None:
        self._connection.send(messages.ScriptEnded(ending))
        if self._probe.groups.world and not ending.code and threading.main_thread().is_alive():
            # In a thread, which may stay stuck in the recorder for all that we care.
            teller = threading.Thread(target=self._tell_last_evidence, args=[_HARD_EXIT_WAIT], daemon=True)
            teller.start()
            teller.join(_HARD_EXIT_WAIT)
