"""Node 0's way to a verdict: when to ask for evidence, when to look again, and when it is enough."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..checks.catalog import MISTAKES, WASTES, findings, stop_for, summed_up
from ..diagnose.circumstances import with_circumstances
from ..diagnose.explain import explain, needs_histories
from ..diagnose.places import located
from ..protocol.cluster import EvidenceRequest
from ..protocol.codec import Message
from ..protocol.observations import RankView
from ..protocol.verdicts import Verdict
from . import verdicts
from .commands import ShowFinding
from .fault_catcher import FaultCatcher
from .rules import Rules


@dataclass
class Judging:
    """Node 0's progress towards one attempt's verdict. Call `step` after any news of the ranks."""

    request: EvidenceRequest = field(default_factory=EvidenceRequest)  # the latest request
    requested_at: float = 0.0
    trouble_since: float | None = None  # a rank has failed, or is lost to NaN
    trouble_request: int | None = None
    suspected_since: float | None = None  # when a deadlock or a hang was first suspected
    suspicion_request: int = 0
    pending_verdict: Verdict | None = None  # it stands, and waits only for the last stacks
    warned: list[str] = field(default_factory=list)  # the kinds of finding that were warned of

    @property
    def is_busy(self) -> bool:
        return self.trouble_since is not None or self.suspected_since is not None or self.pending_verdict is not None

    def step(
        self, views: Sequence[RankView], answered: int, now: float, rules: Rules, out: list[Message]
    ) -> Verdict | None:
        """`answered` is the latest request that all nodes have answered. A new one is left in `request`."""
        verdict = self._step(views, answered, now, rules, out)
        with FaultCatcher(out):
            verdict = verdict and summed_up(verdict, views, rules.policy, self.warned)
        return verdict

    def _step(
        self, views: Sequence[RankView], answered: int, now: float, rules: Rules, out: list[Message]
    ) -> Verdict | None:
        is_answered, timings = answered == self.request.number, rules.timings
        if self.pending_verdict:
            is_over = is_answered or now >= self.requested_at + timings.final_evidence
            return self._conclude(self.pending_verdict, views, out) if is_over else None
        if any(view.is_held for view in views):  # the verdict will be the same once the debugger is left
            return None
        is_troubled = any(view.failed for view in views)
        with FaultCatcher(out):
            is_troubled = verdicts.is_troubled(views, rules.policy)
        if not is_troubled:  # perhaps no longer: a script can recover from NaN
            self.trouble_since = self.trouble_request = None
        elif self.trouble_since is None:
            self.trouble_since = now
        has_evidence = self.trouble_request is not None and (is_answered or now >= self.requested_at + timings.evidence)
        found = self._judge(views, now, has_evidence, rules, out)
        if not self._is_confirmed(found, is_answered, now, rules):
            return None
        explains = False
        with FaultCatcher(out):
            explains = found is not None and needs_histories(found)
        if found and (found.kind == "hang" or explains):
            self.pending_verdict, suspect = found, found.ranks[0] if found.kind == "hang" else None
            self._ask(now, final=True, suspect=suspect, explains=explains)
        elif found:
            return _placed(found, views, out, everyone=False)
        elif self.trouble_since is not None and self.trouble_request is None:
            self._ask(now)
            self.trouble_request = self.request.number
        return None

    def _conclude(self, verdict: Verdict, views: Sequence[RankView], out: list[Message]) -> Verdict:
        with FaultCatcher(out):
            verdict = explain(verdict, views)
        return _placed(verdict, views, out, everyone=verdict.kind != "crash")

    def _judge(
        self, views: Sequence[RankView], now: float, has_evidence: bool, rules: Rules, out: list[Message]
    ) -> Verdict | None:
        found, waited = verdicts.by_exit_codes(views), 0.0 if self.trouble_since is None else now - self.trouble_since
        with FaultCatcher(out):
            found = verdicts.judge(views, rules.policy, waited, has_evidence)
            if found is None or found.kind == "ok":
                seen = findings(views, rules.policy)
                found = stop_for(seen, rules.policy) or found
                # A note waits for the last screen.
                warnings = [finding for finding in seen if finding.level == "warning"]
                out += (
                    ShowFinding(finding) for finding in warnings if not (found and finding.kind in (*MISTAKES, *WASTES))
                )
                self.warned = sorted({*self.warned, *(finding.kind for finding in warnings)})
        return found

    def _is_confirmed(self, found: Verdict | None, is_answered: bool, now: float, rules: Rules) -> bool:
        """Evidence is of different ages, and a wait may just have ended. So a deadlock must outlast a fresh look.

        So must a hang on several nodes, whose summaries are up to some seconds old.
        """
        is_doubtful = found and (found.kind == "desync" or (found.kind == "hang" and rules.has_agent))
        if not is_doubtful or self.trouble_since is not None:
            self.suspected_since = None
            return True
        if self.suspected_since is None:
            self.suspected_since, self.suspicion_request = now, self.request.number + 1
        if self.request.number == self.suspicion_request:
            return is_answered
        if now - self.suspected_since >= rules.timings.second_look:
            self._ask(now)
        return False

    def _ask(self, now: float, *, final: bool = False, suspect: int | None = None, explains: bool = False) -> None:
        self.request, self.requested_at = EvidenceRequest(self.request.number + 1, final, suspect, explains), now


def _placed(verdict: Verdict, views: Sequence[RankView], out: list[Message], *, everyone: bool) -> Verdict:
    with FaultCatcher(out):
        verdict = located(verdict, views, everyone=everyone)
        verdict = with_circumstances(verdict, views)
    return verdict
