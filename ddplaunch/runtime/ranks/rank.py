"""Keeps one rank's view up to date, from its probe, its output and /proc.

What a view refers to is replaced, never changed in place: the core holds on to it.
"""

import math
import time
from collections import deque
from dataclasses import replace
from typing import NamedTuple

from ...console.stream import Transcript
from ...diagnose.errors import was_ended_by_watchdog
from ...diagnose.progress import ProgressClock, Traffic
from ...protocol import counters
from ...protocol import probe as messages
from ...protocol.codec import Message
from ...protocol.frames import Stack, Variables
from ...protocol.history import History
from ...protocol.observations import Ending, Evidence, RankView
from ...protocol.time_split import Profile, TimeSplit
from ...protocol.verdicts import STALL
from ...reaper import linux, tree
from .probe_client import ProbeClient

_KEPT_STEPS = 40
_LONGEST_FINALISING = 60.0
_ANSWER_WAIT = 3.0  # limited, since a rank that holds the GIL never answers
_EXCEPTHOOK_WAIT = 10.0  # for the exit code that a script's own hook has chosen


class StepSample(NamedTuple):
    at: float
    step: int
    loss: float | None
    time: TimeSplit | None


class Rank:
    """What we know of one rank. The loop's thread updates it; a thread that forces stacks only reads it."""

    def __init__(self, view: RankView, transcript: Transcript, *, is_worker: bool = False) -> None:
        self.view, self.transcript = view, transcript
        self.is_worker = is_worker  # started by the script, which may well handle its failure
        self.clock = ProgressClock(time.monotonic())
        self.probe: ProbeClient | None = None
        self._displaced: list[ProbeClient] = []  # probes that a newer Python of the wrapper script has replaced
        self.stacks: list[Stack] = []
        self.collective_history: History | None = None  # too large for its view, until the verdict is final
        self.dropped = 0  # the number of dropped steps
        self.saving = messages.Saving("")  # its latest save, whose path is empty if it went to memory
        self.recent_steps: deque[StepSample] = deque(maxlen=_KEPT_STEPS)
        self.profile, self.variables = Profile(), list[Variables]()  # the probe's latest answers
        self.epochs = 0
        self._handling: tuple[Ending, int] | None = None  # the exception and the step at its last collective
        self._asked_at = self._owes_since = self._seen_gone_at = 0.0
        self._last_stall: Evidence | None = None
        self._is_nan_inherited = False  # the view's NaN is from an earlier process
        self._is_traced = False  # held by gdb or the like

    @property
    def is_probed(self) -> bool:
        return self.probe is not None and not self.probe.channel.closed

    @property
    def is_launcher(self) -> bool:
        """True if this rank has started ranks of its own and has not trained, so that its silence says nothing."""
        return not self.steps and any(seen.subject == "launcher" for seen in self.view.observed(messages.Unwatched))

    @property
    def steps(self) -> int:
        return self.view.backwards or self.view.beats

    @property
    def in_flight_at_last_collective(self) -> Ending | None:
        return self._handling[0] if self._handling and self._handling[1] == self.view.backwards else None

    def attach(self, probe: ProbeClient) -> None:
        """A wrapper script may run several Pythons: follow the one in a process group, or else the newest."""
        if probe.joined or not (self.is_probed and self.probe and self.probe.joined):
            self.read_counters(time.monotonic())
            self.view.steps_before += self.view.backwards if self.view.ending else 0
            earlier = filter(None, [*self._displaced, self.probe])
            self._displaced = [other for other in earlier if other is not probe and not other.channel.closed]
            self.probe, self._is_nan_inherited = probe, True
            self.view.ending = self.view.evidence = None

    def _return_to_training(self) -> None:
        """Follow the training's probe again, once a Python that ran beside it has ended well without a step."""
        ending = self.view.ending
        if self.is_probed or self.steps or not ending or ending.code or ending.how == "raised":
            return
        for probe in self._displaced:
            if not probe.channel.closed and probe.page.values[counters.BACKWARDS]:
                self.attach(probe)
                return

    def take(self, message: Message, probe: ProbeClient) -> None:
        view = self.view
        if isinstance(message, messages.SiteSeen):
            probe.sites[message.number] = message.frames
        if isinstance(message, messages.Joining):
            probe.joined = view.joined = True
            view.world = message.world
        if isinstance(message, messages.Joining | messages.ImportingTorch) and probe is not self.probe:
            self.attach(probe)
        if probe is not self.probe:
            return
        match message:
            case messages.NanSeen(nan):
                self._is_nan_inherited = False
                view.nan = None if nan.is_over or (nan.cause == "dropped" and not nan.streak) else nan
                if nan.is_harmless or (nan.is_over and nan.was_ever_non_finite):
                    view.survived_nan = view.survived_nan or nan
            case messages.CaughtSeen(caught):
                view.caught = caught
            case messages.UnusedSeen(unused):
                view.unused = unused
            case messages.HistoryAnswer(_, history):
                self.collective_history = history
            case messages.Saving():
                self.saving = message
            case messages.Handling(in_flight, backwards):
                self._handling = (in_flight, backwards) if in_flight else None
            case messages.ProfileAnswer(_, profile):
                self.profile = profile
            case messages.StacksAnswer(_, stacks, variables):
                self.stacks, self.variables = stacks, variables
            case messages.ScriptEnded(ending):
                self._take_ending(ending)
            case messages.EvidenceAnswer(_, evidence, progress):
                self._read_everything()
                self.stacks = evidence.stacks or self.stacks
                evidence.still = min(evidence.still, STALL)  # so that one long wait gives the same evidence each time
                if view.ending or progress == sum(probe.page.values[counters.PROGRESS]):
                    view.evidence = evidence
                if evidence.stacks and any(group.pending for group in evidence.groups):
                    self._last_stall = evidence

    def _take_ending(self, ending: Ending) -> None:
        view = self.view
        self._read_everything()  # or the wait that has just ended would still count as silence
        view.ending, view.evidence, view.ended_at = ending, None, ending.at
        view.raised = self._has_raised() and not ending.may_be_handled
        if view.nan and not self._is_the_script:
            view.nan = replace(view.nan, may_be_followed=True)
        self.stacks = [Stack("main", ending.frames)] if ending.frames else self.stacks

    def end_trials(self) -> None:
        """No process will follow the last one that has trained."""
        if self.view.nan and self.view.nan.may_be_followed:
            self.view.nan = replace(self.view.nan, may_be_followed=False)

    def note_exit(self, code: int, at: float) -> None:
        view = self.view
        self._read_everything()
        self.end_trials()
        view.exit_code, view.tail, view.paused, view.quiet = code, self.transcript.tail, False, 0.0
        was_raised = view.raised or bool(view.ending and view.ending.how == "raised" and code == 1)
        view.raised, view.ended_at = was_raised and code != 0, view.ended_at or at

    @property
    def _is_the_script(self) -> bool:
        """True if the probe is in the script itself, not in a child of it, after which it may start another."""
        return self.probe is not None and self.probe.pid == self.view.pid and not self.is_worker

    def _has_raised(self) -> bool:
        return self._is_the_script and self.view.ending is not None and self.view.ending.how == "raised"

    def read_last_output(self) -> None:
        view = self.view
        has_timed_out = self._last_stall is not None and was_ended_by_watchdog(self.transcript.tail)
        view.tail = self.transcript.tail if view.ending or not view.alive or has_timed_out else ""
        if view.failed and has_timed_out:
            view.evidence = self._last_stall  # the abort has made its collectives look finished

    def _read_everything(self) -> None:
        """Transitions change with every step, so the view gets them only when a verdict may need them."""
        self.read_counters(time.monotonic())
        if self.probe:
            self.view.transitions = self.probe.passes.transitions(self.probe.sites)

    def read_counters(self, now: float) -> bool:
        if self.probe is None:
            return False
        view, values = self.view, self.probe.page.values
        view.forwards, view.backwards, view.beats = map(int, values[: counters.COLLECTIVES])
        if self._is_nan_inherited and view.backwards:  # the next trial, in a process of its own
            view.nan = None
        view.last_was_forward = bool(values[counters.LAST_WAS_FORWARD])
        view.updates = int(values[counters.UPDATES])
        view.has_optimizer = bool(values[counters.HAS_OPTIMIZER])
        self.dropped = int(values[counters.DROPPED])
        in_phase = values[counters.PHASE_LIMIT] and view.beats + view.backwards <= values[counters.PHASE_ENDS_AFTER]
        view.phase_limit = values[counters.PHASE_LIMIT] if in_phase else None
        view.phase = self.probe.page.phase if values[counters.PHASE_LIMIT] else ""
        view.paused = bool(values[counters.DEBUGGING]) and self.is_probed
        self.transcript.is_prompting = view.paused and not view.is_held  # under --debug its prompt goes past us
        self.probe.fold_events()
        for fold in self.probe.folds:
            fold.show(view, self.probe.sites)
        self.epochs, view.tally = self.probe.passes.epochs, self.probe.passes.tally(self.probe.sites)
        if not self.recent_steps or self.recent_steps[-1].step != self.steps:
            self.recent_steps.append(StepSample(now, self.steps, self.probe.passes.loss, view.time))
        moved = self.clock.see_counters(sum(values[counters.PROGRESS]), now)
        self._note_progress(moved)
        return moved

    def observe(self, now: float) -> None:
        view = self.view
        self._return_to_training()
        view.paused, view.is_unwatched = False, not self.is_probed or self.is_launcher
        if not view.alive:
            self._seen_gone_at = self._seen_gone_at or now
            view.quiet = STALL if now - self._seen_gone_at >= STALL else 0.0
        if not view.alive or not view.pid:
            return
        if self.read_counters(now):
            view.stopped = False
        elif self.clock.wants_traffic(self.transcript.size, now):
            pid = self.probe.pid if self.probe and self.is_probed else view.pid
            self._note_progress(self.clock.see_traffic(self._traffic(pid), now))
            state = process.state if (process := linux.describe(pid)) else ""
            view.stopped, self._is_traced = state == "T", state == "t"
            if state in ("R", "D") and self._is_finalising(now):
                self.clock.pause(math.inf, now)
                self._note_progress(moved=False)
        view.paused = view.paused or (self._is_traced and view.quiet > 0)
        view.raised |= self._has_raised() and view.quiet >= _EXCEPTHOOK_WAIT
        if self.probe:
            self._ask_if_stalled(self.probe, now)

    def _ask_if_stalled(self, probe: ProbeClient, now: float) -> None:
        view = self.view
        if view.quiet >= STALL and now - self._asked_at >= min(max(view.quiet / 4, 0.9), 10):
            self._asked_at = now
            if not probe.owes("evidence"):
                self._owes_since = now
            view.transitions = probe.passes.transitions(probe.sites)  # it may never answer
            probe.ask("evidence")
        is_unknown = view.evidence is None and not view.stopped
        view.owes_answer = is_unknown and probe.owes("evidence") and now - self._owes_since < _ANSWER_WAIT

    def _is_finalising(self, now: float) -> bool:
        since = self.probe.page.values[counters.FINALISING_SINCE] if self.probe else 0.0
        return bool(since) and now - since < _LONGEST_FINALISING

    def _note_progress(self, moved: bool) -> None:
        view = self.view
        view.quiet, view.longest_gap = self.clock.quiet, self.clock.longest_gap
        if moved and not view.ending:
            view.evidence = None

    def _traffic(self, pid: int) -> Traffic:
        main, own = linux.io(pid, thread=pid), linux.io(pid)
        if main is None or own is None:
            return Traffic(self.transcript.size)
        helpers = [
            io for process in tree.descendants(self.view.pid) if process.pid != pid and (io := linux.io(process.pid))
        ]
        everything = sum(io.read + io.written for io in [own, *helpers])
        # The probe reads source files to describe a stack, which is no progress of the script's.
        if self.probe and (probes := linux.io(pid, thread=int(self.probe.page.values[counters.PROBE_THREAD]))):
            everything -= probes.read
        return Traffic(self.transcript.size, main.read, main.written, own.written if self.is_probed else 0, everything)

    @property
    def saved_at(self) -> float:
        return self.probe.page.values[counters.SAVED_AT] if self.probe else 0.0

    @property
    def is_saving(self) -> bool:
        return self.probe is not None and self.is_probed and bool(self.probe.page.values[counters.SAVING])
