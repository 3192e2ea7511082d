"""What the probe tells the supervisor when it is asked, and unasked when the script ends."""

import sys
import threading
from time import monotonic
from typing import Any

from ...protocol import counters
from ...protocol import probe as messages
from ...protocol.observations import Ending, Evidence
from .. import stacks
from ..caught import CaughtWatch
from ..children import Children
from ..probe import Probe
from ..profiler import Profiler
from ..thread import INSPECTION_WAIT
from ..torch_api import signs
from .collectives import Collectives, Occasion, RecorderReading
from .endings import Endings
from .locals import shown_variables

_LAST_LOSSES_WAIT = _LAST_WORDS_WAIT = 2.0
_HARD_EXIT_WAIT = 0.5
_TORCHS_ERRORS = ("RuntimeError: [", "torch.distributed.")  # gloo's errors begin with its source file


class Answers:
    """Gathers what the supervisor is told: on the probe's thread when asked, on the script's when it ends."""

    def __init__(self, probe: Probe, endings: Endings, caught: CaughtWatch, children: Children) -> None:
        self._probe, self._connection, self._shield, self._thread = probe, probe.connection, probe.shield, probe.thread
        self._endings, self._caught, self._children = endings, caught, children
        self._collectives, self._profiler = Collectives(probe.groups, probe.gate), Profiler(probe.connection)
        probe.thread.handlers[messages.Question] = self._answer
        probe.thread.samplers.append(self._profiler)
        probe.log.on_handled = self._tell_of_handled
        endings.on_ending, endings.on_hard_exit = self._script_ended, self._hard_exit

    def _answer(self, question: messages.Question) -> None:
        match question.topic:
            case "stacks" | "locals":
                self._send_stacks(question.topic)
            case "evidence" | "full_evidence":
                self._send_evidence(question.topic)
            case "history":
                self._send_history()
            case "profile":
                self._profiler.begin(question.seconds, monotonic())

    def _send_stacks(self, topic: messages.Topic) -> None:
        main = self._thread.main_thread
        variables = shown_variables(stacks.innermost_frame(main)) if topic == "locals" else []
        self._connection.send(messages.StacksAnswer(topic, stacks.all_stacks(stacks.of_threads(main), main), variables))

    def _send_evidence(self, topic: messages.Topic) -> None:
        now, threads, in_flight = monotonic(), stacks.of_threads(self._thread.main_thread), self._exception_in_flight()
        main = threads[self._thread.main_thread]
        self._probe.activity.sample(main, now)
        evidence = Evidence(
            stacks=stacks.all_stacks(threads, self._thread.main_thread),
            call=signs.blocking_call(main),
            shortest_timeout=signs.timeout_of_call(main),
            in_flight=in_flight,
            still=self._probe.activity.still(now),
            busy=self._probe.activity.is_busy(now),
            lock_file=signs.awaited_lock_file(main),
            awaited_at_exit=self._children.awaited_at_exit(threads, self._thread.main_thread),
        )
        self._tell(evidence, "stall" if topic == "evidence" else "trouble")

    def _exception_in_flight(self) -> Ending | None:
        handled: Any = sys._current_exceptions().get(self._thread.main_thread)  # type: ignore[attr-defined,unused-ignore]
        handled = handled[1] if isinstance(handled, tuple) else handled
        if handled is None:
            return None
        ending = self._endings.describe_exception(handled, in_flight=True)
        # A library that catches its own exception on the spot, as logging does at a miss in its cache, has not failed.
        return None if len(ending.frames) == 1 and not ending.frames[0].user else ending

    def _tell_of_handled(self, error: BaseException | None) -> None:
        """Send the exception now: gloo aborts a rank whose clean-up calls a collective that the others do not."""
        if self._connection.channel:
            in_flight = None if error is None else self._endings.describe_exception(error, in_flight=True)
            self._connection.send(messages.Handling(in_flight, int(self._connection.page.values[counters.BACKWARDS])))

    def _read(self, evidence: Evidence, occasion: Occasion) -> RecorderReading:
        sites = list(self._probe.step.gpu_sites)
        only_site = stacks.frames_at(sites) if len(sites) == 1 else []
        return self._collectives.add_to(evidence, occasion, only_site, self._probe.activity.still_since)

    def _tell(self, evidence: Evidence, occasion: Occasion) -> RecorderReading:
        reading = self._shield.safely(self._read, evidence, occasion)
        progress = sum(self._connection.page.values[counters.PROGRESS])
        topic: messages.Topic = "full_evidence" if occasion == "trouble" else "evidence"
        self._connection.send(messages.EvidenceAnswer(topic, evidence, progress))
        return reading or RecorderReading()

    def _send_history(self) -> None:
        self._tell_history(self._read(Evidence(), "history"))

    def _tell_history(self, reading: RecorderReading) -> None:
        history = self._probe.log.history(reading.groups, reading.operations)
        history.wrapping, history.epochs = self._probe.models.wrapping, self._probe.loaders.latest_epochs()
        self._connection.send(messages.HistoryAnswer("history", history))

    def _script_ended(self, ending: Ending) -> None:
        self._connection.page.values[counters.OWN_WORK] += 1
        if not ending.code:
            self._shield.safely(self._caught.script_ended, self._probe.step.backward_frames)
            self._probe.groups.let_gloo_finish()
            self._probe.windows.on_wrap_up()
            if self._probe.gate.drain(_LAST_LOSSES_WAIT):
                self._probe.windows.on_end()
        ending.losses = list(self._probe.losses.recent) if ending.nan_origin else []
        self._connection.send(messages.ScriptEnded(ending))
        self._tell_last_evidence(INSPECTION_WAIT, may_be_a_victim=ending.headline.startswith(_TORCHS_ERRORS))
        self._connection.flush(_LAST_WORDS_WAIT)

    def _tell_last_evidence(self, limit: float, *, may_be_a_victim: bool = False) -> None:
        if self._probe.groups.world and self._thread.inspection_lock.acquire(timeout=limit):
            try:
                self._shield.safely(self._probe.count_collectives)
                reading = self._tell(Evidence(), "exit")
                if may_be_a_victim:
                    self._shield.safely(self._send_history)
                else:
                    self._shield.safely(self._tell_history, reading)
            finally:
                self._thread.inspection_lock.release()

    def _hard_exit(self, ending: Ending) -> None:
        self._connection.send(messages.ScriptEnded(ending))
        if self._probe.groups.world and not ending.code and threading.main_thread().is_alive():
            # A thread of its own reads the recorder, so that the exit goes on if the reading is stuck.
            teller = threading.Thread(target=self._tell_last_evidence, args=[_HARD_EXIT_WAIT], daemon=True)
            teller.start()
            teller.join(_HARD_EXIT_WAIT)
