"""One node's job as a state machine: `handle` takes an event and the time, and returns commands.

Theory of operation

The runtime waits for something to happen, or until `deadline()`, and hands over one event at a time. `_take` only
notes what the event says. Then `_advance` looks at the state, whatever event has led to it, and names the next
phase; `_enter` does what a phase begins with. So a stop, a lost node or a dead keeper is noticed in every phase.

    GATHERING -> STARTING -> RUNNING <-> DIAGNOSING
        ^   |        |           |           |
        |   |        |           +-----+-----+  a decision
        |   |        |                 v
        |   |        |    AWAITING_SAVES -> TERMINATING ---+
        |   |        |    or AWAITING_LEFTOVERS -----------+-> SWEEPING
        |   |        |       (if all have ended well)             |
        |   +--------+-------------> LEAVING <--------------------+
        |     a decision                v
        +------ BACKING_OFF <---- RELEASING_GPUS ----> CLOSING -> REPORTING -> DONE

A rank goes STARTING -> RUNNING -> SIGNALLED -> EXITED, and may leave out the middle two. Until the job is RUNNING, all
are pending alike, and there is no `Attempt`. Every transition stands here; `Attempt` has the work on this node's ranks,
and `Round` that among the nodes.

Limits run out only on a `Tick`, which follows all that had arrived. So a launcher that was itself suspended does not
take an unread answer for a missing one. The waits without a limit of their own are those that the user wants: for a
template that is working, a save that grows, nodes that are alive, and the reader of our output.

The state is plain data. The journal stores it with the events that follow, and replays them through this file.
"""

import enum
import signal
from dataclasses import dataclass, field, replace

from ..checks.catalog import summed_up
from ..diagnose.findings import find_self_evident
from ..protocol import cluster, facts
from ..protocol.cluster import Decision
from ..protocol.codec import Message
from ..protocol.node_facts import TimeLimitNear
from ..protocol.observations import EndedProcess, SaveCause
from ..protocol.verdicts import Verdict
from . import commands as do
from . import events, verdicts
from .attempt import Attempt, RankPhase
from .farewell import Farewell
from .fault_catcher import FaultCatcher
from .gpus import GpuChecks
from .leftovers import LeftoverWait
from .restart import Backoff, lost_gpus, without_restart
from .round import Round
from .rules import NEVER, Rules
from .saves import SaveWait

_STOP_SIGNAL_OF = {"stop_command": signal.SIGTERM, "closed_output": signal.SIGPIPE}
_QUICK_LOOK, _SLOW_LOOK = 0.01, 0.1


class Phase(str, enum.Enum):
    NEW = "new"
    GATHERING = "gathering"  # the nodes gather while the template imports
    STARTING = "starting"  # waiting for the template and the GPUs
    RUNNING = "running"
    DIAGNOSING = "diagnosing"
    AWAITING_SAVES = "awaiting saves"
    TERMINATING = "terminating"
    AWAITING_LEFTOVERS = "awaiting leftovers"
    SWEEPING = "sweeping"
    LEAVING = "leaving"  # leaving the round, once the other nodes no longer need us
    RELEASING_GPUS = "releasing GPUs"  # their memory can outlast its process, and the next attempt would run out
    BACKING_OFF = "backing off"
    CLOSING = "closing"
    REPORTING = "reporting"
    DONE = "done"


WATCHING = (Phase.RUNNING, Phase.DIAGNOSING)


@dataclass
class Job:
    """The core's whole state. The loop's thread calls `handle` for each event, and with a `Tick` at `deadline()`."""

    rules: Rules
    phase: Phase = Phase.NEW
    now: float = 0.0
    ticked_at: float = -NEVER
    phase_began: float = 0.0
    limit: float = NEVER  # when this phase runs out of time
    look_at: float = NEVER
    # What has come from outside
    stop: facts.Interrupted | None = None
    first_ctrl_c: float | None = None
    is_urgent: bool = False  # Ctrl-C was pressed again
    is_time_short: bool = False  # under --requeue, Slurm has warned of the time limit
    keeper_exit: int | None = None
    has_killed_keeper: bool = False
    refusal: cluster.JoinRefused | None = None
    # This time round
    round: Round = field(default_factory=Round)
    has_withdrawn: bool = False
    is_template_settled: bool = False
    attempt: Attempt | None = None
    gpus: GpuChecks = field(default_factory=GpuChecks)
    sweeps: int = 0
    swept: events.Swept | None = None
    is_sweep_hurried: bool = False
    restart: do.AnnounceRestart | None = None
    farewell: Farewell | None = None
    backoff: Backoff = field(default_factory=Backoff)
    # For the report
    past: list[do.PastAttempt] = field(default_factory=list)
    helpers: int = 0
    ended: list[EndedProcess] = field(default_factory=list)
    survivors: list[str] = field(default_factory=list)
    verdict: Verdict | None = None
    is_output_written: bool = False
    out: list[Message] = field(default_factory=list)

    def deadline(self) -> float:
        if self.phase is Phase.NEW:
            return -NEVER
        return min(self.limit, self.look_at, self.gpus.answer_by, self.round.deadline(self.rules))

    def handle(self, event: Message, now: float) -> list[Message]:
        self.now = now
        self._take(event)
        while following := self._advance():
            self.phase, self.phase_began, self.limit = following, now, NEVER
            self.look_at = now + self._look_every()
            self._enter()
        commands, self.out = self.out, []
        return commands

    # ---- Transitions

    def _advance(self) -> Phase | None:
        if self.phase in (Phase.GATHERING, Phase.STARTING, *WATCHING):
            self._withdraw_if_must()
        decision, is_late = self.round.decision, self.ticked_at >= self.limit
        match self.phase:
            case Phase.NEW:
                self._gather(attempt=0, restarts=0, is_restart=False)
                return Phase.GATHERING
            case Phase.GATHERING | Phase.STARTING if self.refusal:
                return Phase.CLOSING
            case Phase.GATHERING | Phase.STARTING if decision:
                return Phase.LEAVING
            case Phase.GATHERING if self.round.placement:
                return Phase.STARTING
            case Phase.STARTING if self._may_start():
                return Phase.RUNNING
            case Phase.RUNNING | Phase.DIAGNOSING if decision:
                verdict = decision.verdict
                have_ended = verdict.kind == "ok" and not isinstance(verdict.facts[0], facts.StepsDone)
                return Phase.AWAITING_LEFTOVERS if have_ended else Phase.AWAITING_SAVES
            case Phase.RUNNING if self._current.judging.is_busy:
                return Phase.DIAGNOSING
            case Phase.DIAGNOSING if not self._current.judging.is_busy:
                return Phase.RUNNING
            case Phase.AWAITING_SAVES if self._may_signal():
                return Phase.TERMINATING
            case Phase.TERMINATING if self._is_done_waiting_for_ranks():
                return Phase.SWEEPING
            case Phase.AWAITING_LEFTOVERS if self._is_done_waiting_for_leftovers():
                return Phase.SWEEPING
            case Phase.SWEEPING if self._is_swept():
                self._end_attempt()
                return Phase.LEAVING
            case Phase.LEAVING if is_late or self._may_leave():
                self._end_round()
                return Phase.RELEASING_GPUS
            case Phase.RELEASING_GPUS if self._is_done_waiting_for_memory():
                return Phase.CLOSING if self.verdict else Phase.BACKING_OFF
            case Phase.BACKING_OFF if is_late or decision or self._must_stop or self.refusal:
                return Phase.GATHERING
            case Phase.CLOSING if self._is_swept():
                return Phase.REPORTING
            case Phase.REPORTING if is_late or self.is_output_written:
                return Phase.DONE
        return None

    def _enter(self) -> None:
        now, timings = self.now, self.rules.timings
        match self.phase:
            case Phase.GATHERING if not (self._must_stop or self.round.decision or self.refusal):
                self.is_template_settled = False
                self.out.append(do.PrepareTemplate())
            case Phase.STARTING:
                self.gpus.ask(now, self.rules, self.out, begins_attempt=True)
            case Phase.RUNNING if self.attempt is None:
                self._start_ranks()
            case Phase.AWAITING_SAVES:
                self._begin_stop()
                self._begin_save_wait()
            case Phase.TERMINATING:
                self._current.signal_ranks(self.stop, now, self.rules, self.out)
            case Phase.AWAITING_LEFTOVERS:
                self._begin_stop()
                self._current.leftovers = LeftoverWait(now)
                self.out.append(do.LookAtLeftovers())
            case Phase.SWEEPING:
                self._sweep_attempt()
            case Phase.LEAVING:
                self._leave()
            case Phase.RELEASING_GPUS:
                self.gpus.ask(now, self.rules, self.out)
            case Phase.BACKING_OFF if self.restart:
                self.out.append(self.restart)
                self.limit = now + self.restart.delay
            case Phase.CLOSING:
                self.round.is_open = False
                self._sweep(do.Sweep(self.sweeps + 1, "all"))
            case Phase.REPORTING:
                if self.verdict:
                    self.out.append(do.WriteReport(self.verdict, self.past, self.helpers, self.survivors, self.ended))
                self.out.append(do.AwaitOutput())
                # Like any program in a pipeline we wait for a slow reader, unless we have been told to go.
                self.limit = now + timings.output_after_signal if self.stop or not self.verdict else NEVER

    # ---- Events

    def _take(self, event: Message) -> None:
        match event:
            case events.Tick():
                self._tick()
            case events.Signalled(signum):
                self._take_signal(signum)
            case events.StopAsked(by):
                is_ending_anyway = self.verdict or (self.round.decision and self.round.decision.next == "end")
                if not (by == "closed_output" and is_ending_anyway):
                    self._take_stop(facts.Interrupted(_STOP_SIGNAL_OF[by], by))
            case events.SliceOver():
                if self.phase in WATCHING:
                    verdict = self._interrupted(facts.Interrupted(signal.SIGTERM))
                    verdict.facts[0] = TimeLimitNear()
                    self.round.propose(Decision(verdict), self.now, self.rules, self.out)
            case events.TemplateSettled():
                self.is_template_settled = True
            case events.AttemptEvent(number) if not (self.attempt and self.attempt.number == number):
                pass
            case events.Observed(_, view):
                self.round.see(view)
                with FaultCatcher(self.out):
                    self.out += map(do.ShowFinding, find_self_evident(self.round.own.views, self.rules.policy))
                self._watch()
            case events.AttemptEvent():
                self._current.take(event, self.now, self.out)
            case events.Swept(number):
                self.swept = self.swept or (event if number == self.sweeps else None)
            case events.KeeperDied(code):
                self.keeper_exit, self.round.is_open = code, False  # the agent dies with it
            case events.GpusChecked():
                self.gpus.hear(event)
                self._watch()
            case events.OutputWritten():
                self.is_output_written = self.phase is Phase.REPORTING
            case cluster.JoinRefused():
                self.refusal = self.refusal or event
            case _:
                self.round.hear(event, self.now, self.rules, self.out)
                if isinstance(event, cluster.PeerViews | cluster.EvidenceRequest):
                    self._watch()

    def _tick(self) -> None:
        self.ticked_at = self.now
        self.round.tick(self.now, self.rules, self.out)
        self.gpus.tick(self.now)
        if self.farewell and self._owes_farewell:
            self.farewell.mention_if_long(self.now, self.rules, self.out, has_had_ctrl_c=self.first_ctrl_c is not None)
        if self.now >= self.look_at:
            self.look_at = self.now + self._look_every()
            if self.phase is Phase.RELEASING_GPUS:
                self.gpus.ask(self.now, self.rules, self.out)
            elif self.phase is Phase.AWAITING_LEFTOVERS:
                self.out.append(do.LookAtLeftovers())
            else:
                self.out.append(do.PollRanks() if self.phase in WATCHING else do.LookAtSaves())

    def _look_every(self) -> float:
        match self.phase:
            case Phase.RUNNING:
                return self.rules.timings.look
            case Phase.DIAGNOSING:
                return self.rules.timings.look_in_trouble
            case Phase.AWAITING_SAVES | Phase.TERMINATING | Phase.AWAITING_LEFTOVERS:
                return min(max((self.now - self.phase_began) / 10, _QUICK_LOOK), _SLOW_LOOK)
            case Phase.RELEASING_GPUS:
                return _SLOW_LOOK
        return NEVER

    def _take_signal(self, signum: int) -> None:
        self.is_time_short |= self.rules.requeue and signum == signal.SIGUSR1
        if signum in self.rules.stop_signals:
            self._take_stop(facts.Interrupted(signum))
        elif signum == signal.SIGTSTP:
            self.out.append(do.Suspend())
        elif self.attempt:
            self.out.append(do.PassOn(signum))

    def _take_stop(self, stop: facts.Interrupted) -> None:
        now, timings = self.now, self.rules.timings
        self.stop = self.stop or stop
        if stop.signum == signal.SIGINT:
            self.out.append(do.OutliveReader())
            self.first_ctrl_c = now if self.first_ctrl_c is None else self.first_ctrl_c
            self.is_urgent |= now - self.first_ctrl_c > timings.same_keypress
            if self.attempt and self.attempt.saves:
                self.attempt.saves.has_had_ctrl_c = True
        if self.phase is Phase.REPORTING:
            self.limit = min(self.limit, now + timings.output_after_signal)

    # ---- Gathering, starting and watching

    @property
    def _current(self) -> Attempt:
        assert self.attempt
        return self.attempt

    def _gather(self, attempt: int, restarts: int, *, is_restart: bool) -> None:
        rules, timings = self.rules, self.rules.timings
        self.round = Round(is_open=rules.has_agent, in_touch_at=self.now, beat_at=self.now)
        if is_restart and rules.limits_regathering:
            is_elastic = rules.min_nodes < rules.max_nodes
            self.round.gather_by = self.now + (timings.elastic_regathering if is_elastic else timings.lost)
        self.has_withdrawn = False
        self.out.append(do.Gather(attempt, restarts, is_leaving=self._owes_farewell))

    def _may_start(self) -> bool:
        is_called_off = self.has_withdrawn or self.round.has_leaver
        return self.is_template_settled and not (self.gpus.is_pending or is_called_off)

    def _start_ranks(self) -> None:
        assert self.round.placement
        self.farewell = None
        self.attempt = Attempt(self.round.placement.attempt, self.now, [RankPhase.STARTING] * self.rules.nproc)
        self.out += [do.StartRanks(self.round.placement), do.PollRanks()]

    def _watch(self) -> None:
        if self.phase in WATCHING and self.round.own.views and not (self.round.decision or self.has_withdrawn):
            self._current.watch(self.round, self.gpus, self.now, self.rules, self.out)

    # ---- Ends that do not come from the ranks

    @property
    def _must_stop(self) -> bool:
        return self.stop is not None or self.keeper_exit is not None or self.has_killed_keeper

    @property
    def _owes_farewell(self) -> bool:
        can_stay = not (self._must_hurry or self.has_killed_keeper)
        return can_stay and self.stop is not None and self.farewell is not None and self.farewell.is_owed(self.stop)

    @property
    def _must_leave(self) -> bool:
        return self._must_stop and not self._owes_farewell

    def _awaits_farewell_gathering(self) -> bool:
        is_gathering = self.round.is_open and not self.round.placement
        if not (self.farewell and self._owes_farewell and is_gathering):
            return False
        return self.farewell.may_await_gathering(self.now, self.rules)

    def _interrupted(self, stop: facts.Interrupted) -> Verdict:
        with FaultCatcher(self.out):
            if self.phase not in WATCHING:
                return verdicts.interrupted(stop, [])
            verdict = verdicts.interrupted(stop, self.round.own.views)
            views = self.round.everyone() if self.round.is_judge else self.round.own.views
            return summed_up(verdict, views, self.rules.policy, self._current.judging.warned) if views else verdict
        return Verdict("interrupted", [], [stop], 128 + stop.signum)

    def _outside_verdict(self) -> Verdict:
        if self.stop:
            return self._interrupted(self.stop)
        code = -signal.SIGKILL if self.keeper_exit is None else self.keeper_exit
        return Verdict("crash", [], [facts.KeeperExited(code)], 128 - code if code < 0 else code or 1)

    def _withdraw_if_must(self) -> None:
        failure = self.attempt.start_failure if self.attempt and not self.attempt.is_frozen else None
        if self.round.decision or self.has_withdrawn or not (self._must_stop or failure):
            return
        if self._awaits_farewell_gathering():
            return
        self.has_withdrawn = True
        verdict = Verdict.of("crash", [], failure) if failure and not self._must_stop else self._outside_verdict()
        whole_job = self.stop is not None and self.stop.by != "signal"
        self.round.withdraw(verdict, self.now, self.rules, self.out, whole_job=whole_job)
        if self.attempt:
            self.attempt.freeze(self.out)

    # ---- Stopping: checkpoints first, then a signal, then a sweep with SIGKILL

    @property
    def _must_hurry(self) -> bool:
        return self.is_urgent or self.keeper_exit is not None

    def _begin_stop(self) -> None:
        self._current.decision = self.round.decision
        self._current.freeze(self.out)

    def _begin_save_wait(self) -> None:
        attempt, now = self._current, self.now
        attempt.saves = SaveWait(now, now + self.rules.shutdown_timeout, now, events.StopStatus(attempt.number))
        attempt.saves.has_had_ctrl_c = self.first_ctrl_c is not None
        if attempt.decision and attempt.decision.verdict.kind != "interrupted":
            self.gpus.ask(now, self.rules, self.out)  # before our own signal, which can leave an Xid too
        self.out.append(do.LookAtSaves())

    def _may_signal(self) -> bool:
        saves = self._current.saves
        assert saves
        return self._must_hurry or (saves.may_signal(self.now, self.rules, self.out) and not self.gpus.is_pending)

    def _is_done_waiting_for_ranks(self) -> bool:
        if self._must_hurry:
            return True
        return self._current.is_done_waiting_for_ranks(self.stop, self.phase_began, self.now, self.rules, self.out)

    def _is_done_waiting_for_leftovers(self) -> bool:
        leftovers = self._current.leftovers
        assert leftovers
        return self._must_stop or leftovers.is_over(self.now, self.rules, self.out)

    def _sweep_attempt(self) -> None:
        patience = 0.0
        if saves := self._current.saves:
            cause: SaveCause = "ctrl_c" if self.is_urgent else "killed" if self._must_hurry else "shutdown_timeout"
            self.out.append(do.WarnOfCutSaves(saves.dumps_are_saves, cause))
            patience = max(saves.deadline - self.now, 0.0) if self.rules.ranks_are_groups else 0.0
        elif leftovers := self._current.leftovers:
            self.ended = leftovers.remaining(self.rules)
        self._sweep(do.Sweep(self.sweeps + 1, "attempt", patience))

    def _sweep(self, sweep: do.Sweep) -> None:
        self.sweeps, self.swept, self.is_sweep_hurried = sweep.number, None, sweep.scope != "attempt"
        self.limit = self.now + sweep.patience + self.rules.timings.sweep
        self.out.append(sweep)

    def _is_swept(self) -> bool:
        if self.swept:
            self.helpers = self.swept.helpers if self.phase is Phase.SWEEPING else self.helpers
            self.survivors = self.survivors or self.swept.survivors
            return True
        if self.is_urgent and not self.is_sweep_hurried:
            self._sweep(do.Sweep(self.sweeps, "hurry"))
        elif self.ticked_at >= self.limit:
            if self.has_killed_keeper:
                return True
            self.has_killed_keeper, self.limit = True, self.now + self.rules.timings.sweep
            self.out.append(do.KillKeeper())
        return False

    def _end_attempt(self) -> None:
        attempt = self._current
        assert attempt.decision
        verdict, lasted = attempt.decision.verdict, self.now - attempt.began
        if verdict.kind not in ("ok", "interrupted"):  # node 0 may not have heard of ours
            own = [fault for fault in self.gpus.latest.faults if fault not in verdict.gpu_faults]
            verdict = replace(verdict, gpu_faults=verdict.gpu_faults + own)
        if self.round.decision == attempt.decision:
            self.round.decision = replace(attempt.decision, verdict=verdict)
            if attempt.decision.next == "restart" and lost_gpus(verdict):  # reported only after the decision
                self.round.decision = without_restart(verdict)
        if attempt.decision.next == "restart":
            has_trained = any(view.backwards or view.beats for view in self.round.own.views)
            self.backoff.note(lasted, trained=has_trained)
        self.past.append(do.PastAttempt(attempt.number, round(lasted, 3), verdict))
        self.out.append(do.EndAttempt(verdict))
        self.attempt = None

    # ---- Between attempts

    def _leave(self) -> None:
        shared = self.round
        assert shared.decision
        if not (shared.is_open and shared.placement):
            if shared.placement and shared.decision.verdict.kind != "node_lost":  # the others have ended without us
                self.farewell = None
            shared.is_open = False
            return
        goes_on = shared.decision.next != "end" and not self.survivors
        self.farewell = Farewell(is_needed=not shared.can_go_on_without_us(self.rules)) if goes_on else None
        patience = self.rules.shutdown_timeout + 5
        # A requeue ends the job on all nodes, so like a restart it waits for each one's save.
        needs_all = shared.decision.next == "restart" or (self.is_time_short and shared.decision.next == "end")
        restarts = needs_all and not (self._must_leave or self.survivors)
        leave = cluster.Leave(patience, shared.decision.lost, shared.decision.next == "end", restarts)
        self.out.append(do.TellAgent(leave))
        if not restarts:  # otherwise all stay until the last has stopped its ranks, or has fallen silent
            shared.has_left, self.limit = True, self.now + patience + 5

    def _may_leave(self) -> bool:
        return not self.round.is_open or (self.is_urgent if self.round.has_left else self._must_leave)

    def _end_round(self) -> None:
        decision, placement = self.round.decision, self.round.placement
        assert decision
        self.round.is_open = False
        if placement and decision.next != "end" and not (self._must_leave or self.survivors):
            is_restart = decision.next == "restart"
            restarts = placement.restarts + is_restart
            delay = self.backoff.delay if is_restart else 0.0
            self.restart = None if self.stop else do.AnnounceRestart(decision, restarts, delay)
            # At once, so that the other nodes can tell our waiting from our absence.
            self._gather(placement.attempt + 1, restarts, is_restart=is_restart)
            return
        was_to_go_on = decision.next != "end" or self.farewell is not None
        is_cut_short = was_to_go_on and self._must_stop and not self.has_killed_keeper
        self.farewell = None
        self.verdict = self._outside_verdict() if is_cut_short else decision.verdict
        last = self.past[-1].verdict if self.past else self.verdict
        if last.exit_code and last.facts[0] != self.verdict.facts[0]:
            earlier = facts.EarlierAttempt(last.kind, last.ranks, last.facts[0], last.launcher)
            self.verdict = replace(self.verdict, facts=[*self.verdict.facts, earlier])

    def _is_done_waiting_for_memory(self) -> bool:
        timings, held = self.rules.timings, self.gpus.latest.held
        if self.gpus.is_pending:
            return False
        patience = timings.gpu_release_at_end if self.verdict or self.stop else timings.gpu_release_before_restart
        if held and (self.now - self.phase_began >= patience or self.is_urgent):
            self.out.append(do.Warn(facts.MemoryHeld(held)))
            return True
        return not held
