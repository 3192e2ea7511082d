"""One attempt, from the start of its ranks to the decision that ends it."""

import time

from ..core.restart import may_restart
from ..diagnose import judge
from ..diagnose.hang import exceptions_in_flight
from ..diagnose.places import located
from ..job.spec import Placement
from ..protocol.verdicts import STALL, Policy, Verdict
from ..words import signal_name
from . import autopsy
from .cluster import Cluster, Decision
from .crew import Crew
from .gpu_watch import GpuWatch
from .node import Node

_ANSWER_WAIT = 0.8
_FINAL_ANSWERS_WAIT = 6.0
_TROUBLED_TICK = 0.05
_SECOND_LOOK_AFTER = 0.3
_SUSPENDED_AFTER = 3.0  # a gap this long between our own turns means that we were not running
_WORTH_SHOWING = 5.0
_ASK_GPUS_EVERY = 5.0


def outside_verdict(node: Node) -> Verdict:
    """For an end that did not come from the ranks."""
    code = node.keeper.exit_code
    if node.interrupts.signum or code is None:
        return judge.interrupted(node.interrupts.signum, node.interrupts.by)
    how = f"was killed by {signal_name(-code)}" if code < 0 else f"exited with code {code}"
    return Verdict("crash", [], f"the keeper, the ranks' parent process, {how}", 128 - code if code < 0 else code or 1)


class Attempt:
    def __init__(self, node: Node, cluster: Cluster, placement: Placement, gpus: GpuWatch) -> None:
        self._node, self._cluster, self._placement, self._gpus = node, cluster, placement, gpus
        self._gpus_asked: tuple[object, float] = (None, 0.0)  # about which trouble, and when
        self.crew = Crew(node, placement, cluster.listener)
        spec = node.spec
        self._policy = Policy(
            spec.hang_timeout, spec.on_nan in ("stop", "skip"), spec.nan_patience, spec.probe != "off"
        )
        self._answered = 0
        self._trouble_since: float | None = None
        self._conviction: tuple[Verdict, float] | None = None  # waiting for the last evidence, until that time
        self._suspicion: tuple[float, int] | None = None  # of a deadlock: since when, and the inquiry that settles it
        self._last_tick = time.monotonic()
        self._has_inquired = self._has_proposed = self._was_suspended = False

    def run(self) -> Decision:
        node, cluster, crew = self._node, self._cluster, self.crew
        crew.start()
        while not cluster.decision:
            is_calm = self._trouble_since is None and not (self._conviction or self._suspicion)
            tick = node.spec.tick if is_calm else _TROUBLED_TICK
            if not (crew.has_news or cluster.has_news):
                node.loop.turn(self._last_tick + tick)
            if node.must_stop():
                return self._withdraw(outside_verdict(node))
            if crew.start_failure:
                return self._withdraw(Verdict("crash", [], f"a rank could not be started: {crew.start_failure}", 1))
            is_due = time.monotonic() >= self._last_tick + tick
            if is_due:
                with node.shielded("watching the ranks"):
                    self._observe()
            if is_due or crew.has_news or cluster.has_news:
                crew.has_news = cluster.has_news = False
                self._answer_inquiry()
                self._ask_about_gpus()
                cluster.share(crew.views(), self._answered)
                if cluster.is_judge and not self._has_proposed:
                    self._judge()
        return cluster.decision

    def _withdraw(self, verdict: Verdict) -> Decision:
        views = self.crew.views()
        if verdict.kind == "interrupted" and any(view.alive and view.quiet >= _WORTH_SHOWING for view in views):
            verdict = located(verdict, views, everyone=True)  # most likely that is why the user gave up
            verdict.details = exceptions_in_flight(views)
        self._cluster.withdraw(verdict, whole_job=bool(self._node.interrupts.by))
        return self._cluster.decision or Decision(verdict)

    def _observe(self) -> None:
        now = time.monotonic()
        elapsed, self._last_tick = now - self._last_tick, now
        if self.crew.is_frozen:
            return
        ranks, blocked = self.crew.ranks, self._node.relay.is_blocked
        if blocked or elapsed > _SUSPENDED_AFTER or self._was_suspended or any(rank.view.paused for rank in ranks):
            for rank in self.crew.all_ranks:
                rank.clock.pause(elapsed, now)
        self._was_suspended = False
        self.crew.observe(now)
        for rank in ranks:
            rank.view.paused |= blocked and rank.view.alive

    def _ask_about_gpus(self) -> None:
        views, now = self.crew.views(), time.monotonic()
        trouble = [view.rank for view in views if view.failed], self._answered
        is_stalled = any(view.alive and view.quiet >= STALL for view in views)
        is_new = any(trouble) and trouble != self._gpus_asked[0]
        if is_new or (is_stalled and now - self._gpus_asked[1] >= _ASK_GPUS_EVERY):
            self._gpus_asked = trouble, now
            views[0].gpu_faults = self._gpus.faults() or views[0].gpu_faults

    def suspend(self, suspended: bool) -> None:
        self._was_suspended = True
        self.crew.suspend(suspended)

    def _answer_inquiry(self) -> None:
        inquiry, loop = self._cluster.inquiry, self._node.loop
        if inquiry.number == self._answered:
            return
        if inquiry.final:
            self.crew.freeze()
        asked = [rank for rank in self.crew.ranks if rank.is_probed and not (inquiry.final and rank.view.frames)]
        probes = [rank.probe for rank in asked if rank.probe]
        for probe in probes:
            probe.ask("evidence")
        loop.until(lambda: not any(probe.owes("evidence") for probe in probes), _ANSWER_WAIT)
        if inquiry.final:
            suspects = [rank for rank in self.crew.ranks if rank.view.rank in inquiry.suspects[:1]]
            for rank in suspects:
                autopsy.add_native_stack(loop, rank)
            autopsy.force_stacks(loop, [rank for rank in asked if rank.probe and rank.probe.owes("evidence")])
            for rank in suspects:
                autopsy.add_loader_stack(loop, rank)
        self._answered = inquiry.number

    def _judge(self) -> None:
        cluster, policy, now = self._cluster, self._policy, time.monotonic()
        views = cluster.everyone(self.crew.views())
        if self._conviction:
            verdict, deadline = self._conviction
            if cluster.is_answered or now > deadline:
                self._propose(located(verdict, views, everyone=True))
            return
        if not judge.is_troubled(views, policy):  # perhaps no longer: a script can recover from NaN
            self._trouble_since, self._has_inquired = None, False
        elif self._trouble_since is None:
            self._trouble_since = now
        is_answered = self._has_inquired and cluster.is_answered
        found = judge.by_exit_codes(views)
        with self._node.shielded("judging"):
            found = judge.judge(views, policy, now - (self._trouble_since or now), is_answered)
            for notice in judge.notices(views, policy) if not found or found.kind == "ok" else []:
                self._node.notify(notice)
        if not self._is_confirmed(found, now):
            return
        if found and found.kind in ("hang", "desync"):
            self._conviction = found, now + _FINAL_ANSWERS_WAIT
            cluster.inquire(final=True, suspects=found.ranks[:1] if found.kind == "hang" else [])
            cluster.has_news = True
        elif found:
            self._propose(located(found, views, everyone=False))
        elif self._trouble_since is not None and not self._has_inquired:
            self._has_inquired = True
            cluster.inquire()
            cluster.has_news = True

    def _is_confirmed(self, found: Verdict | None, now: float) -> bool:
        """Evidence is of different ages, and a wait may just have ended. A deadlock must outlast a fresh look."""
        cluster = self._cluster
        if not (found and found.kind == "desync" and self._trouble_since is None):
            self._suspicion = None
            return True
        since, inquiry = self._suspicion = self._suspicion or (now, cluster.inquiry.number + 1)
        if cluster.inquiry.number < inquiry and now - since >= _SECOND_LOOK_AFTER:
            cluster.inquire()
            cluster.has_news = True
        return cluster.inquiry.number == inquiry and cluster.is_answered

    def _propose(self, verdict: Verdict) -> None:
        spec, self._has_proposed = self._node.spec, True
        again = may_restart(verdict.kind, spec.max_restarts - self._placement.restarts, on_nan=spec.restart_on_nan)
        self._cluster.propose(Decision(verdict, "restart" if again else "end"))
