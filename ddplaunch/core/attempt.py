"""This node's ranks from their start to the sweep: what `Job` does in each of the phases between."""

import enum
import signal
from dataclasses import dataclass, field, replace

from ..nan.records import StoppedBeforeWrite
from ..protocol import facts
from ..protocol.cluster import Decision
from ..protocol.codec import Message
from ..protocol.observations import Fact
from . import commands as do
from . import events
from .gpus import GpuChecks
from .judging import Judging
from .leftovers import LeftoverWait
from .restart import may_restart
from .round import Round
from .rules import Rules
from .saves import SaveWait


class RankPhase(str, enum.Enum):
    STARTING = "starting"
    RUNNING = "running"
    SIGNALLED = "signalled"
    EXITED = "exited"


@dataclass
class Attempt:
    """One attempt's state on this node. Only `Job` enters it, and only `Job` knows the phase."""

    number: int
    began: float
    ranks: list[RankPhase]
    judging: Judging = field(default_factory=Judging)
    asked: int = 0  # the latest request for evidence that has been passed to the ranks
    start_failure: Fact | None = None
    is_frozen: bool = False
    decision: Decision | None = None  # the decision as it first was
    saves: SaveWait | None = None
    leftovers: LeftoverWait | None = None
    signum: int = 0
    is_signal_announced: bool = True
    has_mentioned_wait: bool = False

    def take(self, event: events.AttemptEvent, now: float, out: list[Message]) -> None:
        ranks = self.ranks
        match event:
            case events.RankStarted(_, local) if ranks[local] is RankPhase.STARTING:
                ranks[local] = RankPhase.RUNNING
            case events.RankNotStarted(_, local, error, was_warm) if ranks[local] is not RankPhase.EXITED:
                if was_warm and not self.is_frozen:
                    out.append(do.StartCold(local))
                else:
                    ranks[local] = RankPhase.EXITED
                    self.start_failure = self.start_failure or facts.NotStarted(error)
            case events.RankExited(_, local):
                ranks[local] = RankPhase.EXITED
            case events.StartFailed(_, cause):
                self.start_failure = self.start_failure or cause
            case events.LeftoversSeen(_, leftovers) if self.leftovers:
                self.leftovers.see(leftovers, now)
            case events.StopStatus() if self.saves:
                self.saves.see(replace(event, saves=self._able_to_finish(event.saves)), now)

    # ---- RUNNING and DIAGNOSING

    def watch(self, shared: Round, gpus: GpuChecks, now: float, rules: Rules, out: list[Message]) -> None:
        """After any news of the ranks: pass on a request for evidence, tell node 0, and there, judge."""
        gpus.ask_if_troubled(shared.own, now, rules, out)
        if not gpus.is_pending:  # a broken GPU must be known before its rank is blamed
            shared.watch_exit_barrier(now, rules, out)
            shared.share(gpus.latest.faults, now, rules, out)
            if shared.is_judge and not shared.proposal:
                self._judge(shared, now, rules, out)
        if shared.request.number > self.asked:
            self.asked = shared.request.number
            if shared.request.final:
                self.freeze(out)
            out.append(do.CollectEvidence(shared.request))

    def _judge(self, shared: Round, now: float, rules: Rules, out: list[Message]) -> None:
        assert shared.placement
        if verdict := self.judging.step(shared.everyone(), shared.answered, now, rules, out):
            left = rules.max_restarts - shared.placement.restarts
            if may_restart(verdict.kind, left, on_nan=rules.restart_on_nan):
                shared.propose_restart(verdict, now, rules, out)
            else:
                shared.propose(Decision(verdict), now, rules, out)
        elif self.judging.request.number > shared.request.number:
            shared.request = self.judging.request
            if rules.has_agent:
                out.append(do.TellAgent(shared.request))
        elif not self.judging.is_busy:  # in trouble, a finished node may be needed for a restart
            shared.release(out)

    def freeze(self, out: list[Message]) -> None:
        if not self.is_frozen:
            self.is_frozen = True
            out.append(do.Freeze())

    # ---- AWAITING_SAVES and TERMINATING

    def _able_to_finish(self, saves: list[events.Save]) -> list[events.Save]:
        """Leave out the saves that wait for ever: in a deadlock, or for a rank that was stopped before its shard."""
        assert self.decision
        verdict = self.decision.verdict
        if verdict.kind == "desync" and all(save.is_blocked for save in saves):
            return []
        hopeless = [fact.path for fact in verdict.facts if isinstance(fact, StoppedBeforeWrite) and fact.is_distributed]
        return [save for save in saves if save.name not in hopeless]

    def signal_ranks(self, stop: facts.Interrupted | None, now: float, rules: Rules, out: list[Message]) -> None:
        """Pass on the user's `stop`. Without one, send SIGTERM, and spare the ranks that are leaving by themselves."""
        assert self.saves
        self.saves.signal_sent(now, rules)
        self.signum = stop.signum if stop and stop.signum in rules.stop_signals else signal.SIGTERM
        spared = [] if stop else self.saves.status.leaving
        self._signal([local for local in range(rules.nproc) if local not in spared], out)

    def _signal(self, local_ranks: list[int], out: list[Message]) -> None:
        out.append(do.SignalRanks(local_ranks, self.signum))
        for local in local_ranks:
            if self.ranks[local] is not RankPhase.EXITED:
                self.ranks[local] = RankPhase.SIGNALLED

    def is_done_waiting_for_ranks(
        self, stop: facts.Interrupted | None, signalled_at: float, now: float, rules: Rules, out: list[Message]
    ) -> bool:
        saves, lasted = self.saves, now - signalled_at
        assert saves
        are_gone = all(rank is RankPhase.EXITED for rank in self.ranks) and not saves.status.has_workers
        if are_gone or saves.is_time_up(now, rules, out):
            return True
        if lasted > rules.timings.signal_arrives and self.is_signal_announced:
            self.is_signal_announced = False
            out.append(do.AnnounceSignal(False))
        spared = (local for local, rank in enumerate(self.ranks) if rank in (RankPhase.STARTING, RankPhase.RUNNING))
        if overdue := [local for local in spared if stop or local not in saves.status.leaving]:
            self._signal(overdue, out)
        if lasted > rules.timings.mention_wait and not (self.has_mentioned_wait or saves.sizes):
            self.has_mentioned_wait = True
            out.append(do.Say(facts.AwaitingExit(max(saves.deadline - now, 0), saves.has_had_ctrl_c)))
        return False
