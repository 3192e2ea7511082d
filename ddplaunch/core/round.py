"""One attempt as the nodes share it: the placement, what each has told node 0, and the decision that ends it.

Any node may propose a decision, and the first to reach the store stands. On one node a proposal is the decision.

A node whose ranks have finished may ask to leave before that. Node 0 releases it, and only node 0 proposes restarts,
so no restart ever counts on a node that has gone.
"""

from dataclasses import dataclass, field, fields, replace

from ..protocol import cluster, facts, node_facts
from ..protocol.cluster import Decision, EvidenceRequest, NodeView, Placement
from ..protocol.codec import Message
from ..protocol.observations import Fact, GpuFault, RankSummary, RankView
from ..protocol.verdicts import STALL, Verdict
from .commands import Say, TellAgent
from .events import AgentDied
from .restart import lost_gpus, without_restart
from .rules import NEVER, Rules


@dataclass
class Node:
    """The latest that one node has told of its ranks."""

    views: list[RankView] = field(default_factory=list)
    answered: int = 0
    has_details: bool = False
    asks_to_leave: bool = False

    def update(self, view: NodeView) -> None:
        self.views, self.answered = view.views(self.views), view.answered
        self.asks_to_leave = view.asks_to_leave
        self.has_details = self.has_details if view.details is None else bool(view.details)


def summary_of(view: RankView) -> RankSummary:
    return RankSummary(**{field.name: vars(view)[field.name] for field in fields(RankSummary)})


@dataclass
class Round:
    """This node's side of one round. `Job` passes it the agent's messages and every tick."""

    placement: Placement | None = None
    decision: Decision | None = None
    own: Node = field(default_factory=Node)
    nodes: dict[int, Node] = field(default_factory=dict)  # every node's news; only node 0 has them
    request: EvidenceRequest = field(default_factory=EvidenceRequest)
    # With an agent:
    is_open: bool = False  # the agent is gathering, or in touch with the store
    proposal: Decision | None = None
    decide_by: float = NEVER
    gather_by: float = NEVER
    in_touch_at: float = 0.0
    beat_at: float = 0.0
    has_left: bool = False
    status: str = ""  # the gathering's latest status
    fix: str = ""  # the advice that goes with that status
    say_status_at: float = NEVER
    published: NodeView | None = None
    published_at: float = 0.0
    has_new_details: bool = False
    finished_at: float = NEVER  # when all of our ranks had exited well
    is_done_waiting: bool = False  # the exit barrier's timeout has passed since `finished_at`
    released: list[int] = field(default_factory=list)

    @property
    def is_judge(self) -> bool:
        return self.placement is not None and self.placement.node_rank == 0

    def deadline(self, rules: Rules) -> float:
        next_beat = self.beat_at + rules.timings.heartbeat if self.is_open else NEVER
        return min(next_beat, NEVER if self.decision else self.decide_by)

    # ---- Views

    def see(self, view: NodeView) -> None:
        self.own.update(view)
        self.has_new_details |= view.details is not None

    def share(self, gpu_faults: list[GpuFault], now: float, rules: Rules, out: list[Message]) -> None:
        assert self.placement
        view = NodeView(list(map(summary_of, self.own.views)), None, self.own.answered, gpu_faults)
        view.asks_to_leave = self.is_done_waiting and not self._is_needed
        if self.has_new_details:
            view.details = self.own.views if self.own.has_details else []
        if len(self.placement.members) == 1:
            self.nodes.setdefault(0, Node()).update(view)
        elif self._is_worth_publishing(view, now, rules):
            out.append(TellAgent(view))
            self.published, self.published_at = replace(view, details=None), now
        self.has_new_details = False

    def _is_worth_publishing(self, view: NodeView, now: float, rules: Rules) -> bool:
        """Changes go out at once, and mere counts and ages seldom: in a long wait, ever less often."""
        last = self.published
        if not last or view.details is not None or (view.answered, view.gpu_faults) != (last.answered, last.gpu_faults):
            return True
        if view.asks_to_leave != last.asks_to_leave:
            return True
        for before, after in zip(last.summaries, view.summaries, strict=True):
            has_moved_on = before.quiet >= STALL and after.quiet < before.quiet
            if has_moved_on or _standing(before) != _standing(after):
                return True
        pauses = [summary.quiet / 10 for summary in view.summaries if summary.quiet > STALL]
        return now - self.published_at >= min([*pauses, rules.timings.summary])

    def everyone(self) -> list[RankView]:
        """Our own news too counts only once it is back from the store, in its turn among the others'."""
        assert self.placement
        views: list[RankView] = []
        for number, member in enumerate(self.placement.members):
            unheard = (RankView(len(views) + local, member.host, joined=True) for local in range(member.size))
            views += self.nodes[number].views if number in self.nodes else list(unheard)
        return views

    @property
    def answered(self) -> int:
        assert self.placement
        is_complete = len(self.nodes) == len(self.placement.members)
        present = (node for number, node in self.nodes.items() if number not in self.released)
        return min(node.answered for node in present) if is_complete else 0

    # ---- Leaving before the others

    @property
    def _is_needed(self) -> bool:
        assert self.placement
        return self.placement.node_rank in (0, self.placement.store_node)

    def watch_exit_barrier(self, now: float, rules: Rules, out: list[Message]) -> None:
        assert self.placement
        if self.is_done_waiting or self.proposal or any(view.exit_code != 0 or view.failed for view in self.own.views):
            return
        self.finished_at = min(self.finished_at, now)
        # Node 0 keeps our last views, and would never call a hang while a rank seems to have only just exited.
        are_final = all(view.quiet >= STALL for view in self.own.views)
        self.is_done_waiting = are_final and now - self.finished_at >= rules.exit_barrier_timeout
        if self.is_done_waiting and self._is_needed:
            out.append(Say(facts.StayingForOthers(self.placement.node_rank == self.placement.store_node)))

    def release(self, out: list[Message]) -> None:
        """On node 0, release the nodes that have asked to leave."""
        asking = sorted(number for number, node in self.nodes.items() if node.asks_to_leave)
        if asking != self.released:
            self.released = asking
            out.append(TellAgent(cluster.Released(asking)))

    def _hear_of_release(self, nodes: list[int]) -> None:
        assert self.placement
        self.released = sorted({*self.released, *nodes})
        if self.placement.node_rank in nodes and not (self.decision or self.proposal):
            self.decision = Decision(Verdict.of("ok", [], facts.LeftBeforeVerdict(self.placement.members[0].host)))

    # ---- The decision

    def propose(self, decision: Decision, now: float, rules: Rules, out: list[Message]) -> None:
        if self.decision or self.proposal:
            return
        if self.is_open and self.placement:
            self.proposal, self.decide_by = decision, now + 2 * rules.timings.lost
            out.append(TellAgent(decision))
        else:
            self.decision = decision

    def propose_restart(self, verdict: Verdict, now: float, rules: Rules, out: list[Message]) -> None:
        assert self.placement
        if lost_gpus(verdict):
            self.propose(without_restart(verdict), now, rules, out)
        elif self.released and not self._can_go_on_without([], rules):
            gone = facts.NoRestartWithout([self.placement.members[node].host for node in self.released])
            self.propose(Decision(replace(verdict, facts=[*verdict.facts, gone])), now, rules, out)
        else:
            self.propose(Decision(verdict, "restart"), now, rules, out)

    def withdraw(self, verdict: Verdict, now: float, rules: Rules, out: list[Message], *, whole_job: bool) -> None:
        """This node stops, whatever the others do."""
        decision, self.proposal = Decision(verdict), None
        if self.is_open and self.placement:
            node = self.placement.node_rank
            verdict.launcher = self.placement.members[node].host
            decision.next = "regroup" if not whole_job and self._can_go_on_without([node], rules) else "end"
        elif self.is_open and self.status:
            verdict.facts.append(node_facts.NotMet(self.status, self.fix))
        self.propose(decision, now, rules, out)
        self.decide_by = now + rules.timings.withdrawal

    def _can_go_on_without(self, nodes: list[int], rules: Rules) -> bool:
        assert self.placement
        remaining = len(self.placement.members) - len({*nodes, *self.released})
        return remaining >= rules.min_nodes and self.placement.store_node not in nodes

    @property
    def has_leaver(self) -> bool:
        return self.placement is not None and any(member.is_leaving for member in self.placement.members)

    def can_go_on_without_us(self, rules: Rules) -> bool:
        assert self.placement
        return self._can_go_on_without([self.placement.node_rank], rules)

    def _lost(self, nodes: list[int], *causes: Fact, hosts: list[str] | None = None) -> Verdict:
        placement = self.placement
        ranks = [rank for node in nodes for rank in placement.ranks_of(node)] if placement else []
        hosts = hosts or ([placement.members[node].host for node in nodes] if placement else [])
        return replace(Verdict.of("node_lost", ranks, *causes), hosts=hosts)

    def _break_off(self, nodes: list[int], *causes: Fact) -> None:
        """We can no longer hear the others. A decision to end stands; one to go on together cannot."""
        self.is_open = False
        if not self.decision or self.decision.next == "restart":
            self.decision = Decision(self._lost(nodes, *causes))

    def _lose_store(self, error: str | None, rules: Rules) -> None:
        host = self.placement.store_node if self.placement else None
        others = [host] if self.placement and host is not None and host != self.placement.node_rank else []
        self._break_off(others, facts.StoreUnreachable(error, rules.timings.lost))

    # ---- The agent

    def hear(self, message: Message, now: float, rules: Rules, out: list[Message]) -> None:
        self.in_touch_at = now
        match message:
            case Placement() if not (self.placement or self.decision):
                self.placement = message
            case cluster.GatheringStatus(text, fix):
                self.status, self.fix = text, fix
                self.say_status_at = min(self.say_status_at, now + rules.timings.gathering_status)
            case cluster.NodesDidNotGather(why):
                failure = facts.GatheringFailed(f"{why}: {self.status}" if self.status else why)
                self._break_off([], failure, node_facts.NotMet("", self.fix))
            case AgentDied():
                self._break_off([], facts.AgentLost(has_exited=True))
            case cluster.StoreLost(why) if self.is_open:
                self._lose_store(why, rules)
            case cluster.JobIsOver():
                self.decision = self.decision or Decision(Verdict.of("ok", [], facts.NotNeeded()))
            case _ if self.placement and self.is_open:  # before that, it is a straggler from the last round
                self._hear_in_round(message, now, rules, out)

    def _hear_in_round(self, message: Message, now: float, rules: Rules, out: list[Message]) -> None:
        match message:
            case Decision():
                self.decision = self.decision or message
            case EvidenceRequest(number) if number > self.request.number:
                self.request = message
            case cluster.PeerViews(changed):
                for number, view in changed.items():
                    self.nodes.setdefault(number, Node()).update(view)
            case cluster.NodesSilent(nodes, hosts):
                verdict = self._lost(nodes, facts.NodeSilent(rules.timings.lost), hosts=hosts)
                goes_on = self._can_go_on_without(nodes, rules)
                if self.decision and self.decision.next == "restart" and not goes_on:
                    self.decision = Decision(verdict)
                self.propose(Decision(verdict, "regroup" if goes_on else "end", len(nodes)), now, rules, out)
            case cluster.Released(nodes):
                self._hear_of_release(nodes)
            case cluster.Newcomer() if not self.released:  # or a job that is ending well would be begun again
                verdict = Verdict("interrupted", [], [facts.NodeWantsToJoin()], 0)
                self.propose(Decision(verdict, "regroup"), now, rules, out)
            case cluster.RoundOver() if self.decision:
                self.is_open = False

    def tick(self, now: float, rules: Rules, out: list[Message]) -> None:
        timings, gap = rules.timings, now - self.beat_at
        if self.proposal and not self.decision and now >= self.decide_by:
            self.decision = Decision(self.proposal.verdict)
        if not self.is_open or now < self.beat_at + timings.heartbeat:
            return
        if gap > timings.not_running:
            self.in_touch_at, self.gather_by = now, self.gather_by + gap
        self.beat_at, silence = now, now - self.in_touch_at
        if self.placement:
            out.append(TellAgent(cluster.Heartbeat()))
            if silence > timings.lost and not self.has_left:
                self._lose_store(None, rules)
        elif now > self.gather_by:
            self._break_off([], facts.NotBackForRestart(self.status))
        elif silence > timings.silent_agent:
            self._break_off([], facts.AgentLost(has_exited=False))
        elif now >= self.say_status_at and not self.decision:
            self.say_status_at = NEVER
            out.append(Say(facts.StillGathering(self.status)))


def _standing(summary: RankSummary) -> object:
    return summary.joined, summary.paused, summary.is_held, summary.quiet >= STALL
