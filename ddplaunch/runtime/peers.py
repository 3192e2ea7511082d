"""The supervisor's side of a job on several nodes. Node 0 judges; any node may propose an end; the first stands."""

import math
import os
import socket
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..cluster.liveness import LOST_AFTER, SUSPECT_AFTER
from ..errors import LaunchError
from ..job.spec import Member, Placement
from ..protocol.observations import RankView
from ..protocol.verdicts import STALL, Verdict
from ..protocol.wire import Channel, Message, decode, dumps
from ..reaper.services import own_command
from ..words import name_ranks
from .cluster import Cluster, Decision, Inquiry
from .keeper_link import Child
from .node import Node

_TICK = 0.5
_ROLL_DELAY = 1.0  # nodes that arrive together need no commentary
_WITHDRAWAL_WAIT = 1.5
_ELASTIC_REGATHERING = 60.0  # torch first waits out a lost node's keep-alive, and then calls for latecomers
_LOST_HINT = "Look at that host's own output and kernel log, and at the network between the nodes."


def _is_of_note(view: RankView) -> bool:
    return bool(not view.alive or view.quiet >= STALL or view.ending or view.nan or view.paused)


class Peers(Cluster):
    def __init__(self, node: Node) -> None:
        super().__init__(node.spec)
        self._node = node
        ours, theirs = socket.socketpair()
        with theirs:
            command = own_command("ddplaunch.cluster.agent")
            self._courier = node.keeper.spawn_service(command, dict(os.environ), theirs.fileno())
        self._channel = Channel(ours)
        node.loop.listen(self._channel, self._on_message, self._on_courier_gone)
        node.loop.after_each_turn(self._tick)
        self._ticked_at = self._in_touch_at = time.monotonic()
        self._roll: tuple[str, float] | None = None
        self._in_round = False
        self._gather_by, self._last_roll = math.inf, ""

    @property
    def services(self) -> list[Child]:
        return [self._courier]

    @property
    def _is_host(self) -> bool:
        return self.placement is not None and self.placement.node_rank in (0, self._store_node)

    def _send(self, do: str, **fields: object) -> None:
        if not self._channel.closed:
            self._channel.send({"do": do, **fields}, wait=False)

    def join(self, attempt: int, restarts: int) -> None:
        rendezvous = self.spec.rendezvous
        is_restart = bool(self.decision and self.decision.next == "restart")
        is_limit_given = bool({"timeout", "join_timeout"} & rendezvous.conf.keys())
        limit = LOST_AFTER if rendezvous.min_nodes == rendezvous.max_nodes else _ELASTIC_REGATHERING
        self._gather_by = time.monotonic() + limit if is_restart and not is_limit_given else math.inf
        self._last_roll = ""
        self._new_round()
        self._views: dict[int, list[RankView]] = {}
        self._answers: dict[int, int] = {}
        self._shared, self._store_node, self._in_round = "", -1, True
        member = {"host": self._node.host, "size": self.spec.nproc, "role": self.spec.role}
        self._send(
            "join",
            debug_log=self.spec.debug_log,
            rendezvous=rendezvous,
            member=member | {"attempt": attempt, "restarts": restarts},
        )

    def _tick(self) -> None:
        now = time.monotonic()
        if now - self._ticked_at >= _TICK:
            if now - self._ticked_at > SUSPECT_AFTER:  # we were not running
                self._in_touch_at, self._gather_by = now, self._gather_by + now - self._ticked_at
            self._ticked_at = now
            if self.placement and self._in_round:
                self._send("tick")
                if now - self._in_touch_at > LOST_AFTER and not (self.decision and self._is_host):
                    self._on_store_lost({"why": f"no answer for {LOST_AFTER:.0f}s"})
            elif self._in_round and now > self._gather_by:
                self._on_not_gathered(
                    {"why": f"not all nodes came back for the restart; {self._last_roll}".strip("; ")}
                )
            elif self._roll and now >= self._roll[1] and not self.decision:
                self._node.say(self._roll[0])
                self._roll = None
        self._node.loop.wake_at(self._ticked_at + _TICK)

    def _on_message(self, message: Message) -> None:
        self._in_touch_at = time.monotonic()
        if message["event"] != "in_touch":
            self.has_news = True
            getattr(self, "_on_" + message["event"])(message)

    def _on_roll(self, message: Message) -> None:
        self._last_roll = message["text"]
        self._roll = message["text"], self._roll[1] if self._roll else time.monotonic() + _ROLL_DELAY

    def _on_refused(self, message: Message) -> None:
        raise LaunchError(message["why"])

    def _on_placement(self, message: Message) -> None:
        given = message["members"]
        names = Counter(member["host"] for member in given)
        members = [
            Member(
                member["host"] + (f" (node {node})" if names[member["host"]] > 1 else ""),
                member["size"],
                member["role"],
            )
            for node, member in enumerate(given)
        ]
        self._store_node = next((node for node, member in enumerate(given) if member["hosts_store"]), -1)
        attempt, restarts = (max(member[key] for member in given) for key in ("attempt", "restarts"))
        self.placement = Placement(members, message["node"], message["addr"], message["port"], attempt, restarts)
        self._roll = None

    def _on_decision(self, message: Message) -> None:
        self.decision = self.decision or decode(Decision, message["decision"])

    def _on_inquiry(self, message: Message) -> None:
        if not self.is_judge:
            self.inquiry = decode(Inquiry, message["inquiry"])

    def _on_views(self, message: Message) -> None:
        for node, published in message["nodes"]:
            self._answers[node] = published["answered"]
            self._views[node] = [decode(RankView, view) for view in published["views"]]
            for view in self._views[node]:
                view.order[0] = published["ticket"]

    def _lost(self, nodes: Sequence[int], what: str) -> Verdict:
        assert self.placement
        ranks = [view.rank for node in nodes for view in self._at_rest(node)]
        hosts = [self.placement.members[node].host for node in nodes]
        verdict = Verdict.of("node_lost", ranks, f"the launcher of {name_ranks(ranks)} {what}")
        verdict.hosts, verdict.hints = hosts, [_LOST_HINT]
        return verdict

    def _can_go_on_without(self, nodes: Sequence[int]) -> bool:
        left = len(self.placement.members) - len(nodes) if self.placement else 0
        return left >= self.spec.rendezvous.min_nodes and self._store_node not in nodes

    def _on_silent(self, message: Message) -> None:
        nodes = message["nodes"]
        verdict = self._lost(nodes, f"has been silent for {LOST_AFTER:.0f}s")
        if not self.decision:
            self.propose(Decision(verdict, "regroup" if self._can_go_on_without(nodes) else "end", lost=len(nodes)))
        elif self.decision.next == "restart" and not self._can_go_on_without(nodes):
            self.decision = Decision(verdict)

    def _on_newcomer(self, message: Message) -> None:
        self.propose(Decision(Verdict("interrupted", [], "another node wants to join", 0), "regroup"))

    def _on_store_lost(self, message: Message) -> None:
        self._in_round = False
        if self.placement and self._store_node not in (-1, self.placement.node_rank):
            verdict = self._lost([self._store_node], "serves the job's store, and cannot be reached")
        else:
            verdict = Verdict.of("node_lost", [], "the job's store cannot be reached")
        verdict.details = [f"The connection to it: {message['why']}"]
        if not self.decision or self.decision.next == "restart":
            self.decision = Decision(verdict)
        self.has_news = True

    def _on_courier_gone(self) -> None:
        self._on_not_gathered({"why": "our process that talks to the other nodes has died"})

    def _on_not_gathered(self, message: Message) -> None:
        self._in_round, self.has_news = False, True
        self.decision = self.decision or Decision(Verdict.of("node_lost", [], message["why"]))

    def _on_job_over(self, message: Message) -> None:
        self.decision = Decision(Verdict.of("ok", [], "the job under this --rdzv-id ended without needing this node"))

    def _on_round_over(self, message: Message) -> None:
        self._in_round = False

    def share(self, views: Sequence[RankView], answered: int) -> None:
        of_note = answered or any(map(_is_of_note, views))
        body = {"views": views if of_note else [], "answered": answered}
        if (encoded := dumps(body)) != self._shared and (of_note or self._shared):
            self._shared = encoded
            self._send(
                "publish",
                body=body | {"has_ended": any(view.failed or (view.ending and view.ending.code) for view in views)},
            )

    def _at_rest(self, node: int) -> list[RankView]:
        assert self.placement
        first, member = self.placement.first_rank(node), self.placement.members[node]
        return [RankView(first + local_rank, member.host, joined=True) for local_rank in range(member.size)]

    def everyone(self, local: list[RankView]) -> list[RankView]:
        """Our own news too counts only once it is back from the store, in its turn among the others'."""
        assert self.placement
        if len(self.placement.members) == 1:
            return local
        nodes = range(len(self.placement.members))
        return [view for node in nodes for view in self._views.get(node) or self._at_rest(node)]

    def inquire(self, *, final: bool = False, suspects: Sequence[int] = ()) -> None:
        super().inquire(final=final, suspects=suspects)
        self._send("inquire", body=self.inquiry)

    @property
    def is_answered(self) -> bool:
        nodes = range(len(self.placement.members) if self.placement else 0)
        return self.inquiry.number > 0 and all(self._answers.get(node) == self.inquiry.number for node in nodes)

    def propose(self, decision: Decision) -> None:
        self._send("propose", body=decision)

    def withdraw(self, verdict: Verdict, *, whole_job: bool) -> None:
        if self.placement and self._in_round and not self.decision:
            node_rank = self.placement.node_rank
            verdict = replace(verdict, summary=f"{self.placement.members[node_rank].host}: {verdict.summary}")
            self.propose(
                Decision(verdict, "regroup" if not whole_job and self._can_go_on_without([node_rank]) else "end")
            )
            self._node.loop.until(lambda: self.decision or self._node.keeper.is_dead, _WITHDRAWAL_WAIT)
        self.decision = self.decision or Decision(verdict)

    def suspend(self, suspended: bool) -> None:
        self._send("suspend" if suspended else "tick")

    def leave(self) -> None:
        if not (self.placement and self.decision and self._in_round):
            return
        node, decision, patience = self._node, self.decision, self.spec.shutdown_timeout + 5
        restarts = decision.next == "restart" and not node.must_stop()
        self._send(
            "leave", patience=patience, lost=decision.lost, job_is_over=decision.next == "end", restarts=restarts
        )
        if restarts:  # bounded by the other nodes' heartbeats
            node.loop.until(lambda: not self._in_round or node.must_stop())
        else:
            node.loop.until(
                lambda: not self._in_round or node.interrupts.is_urgent or node.keeper.is_dead, patience + 5
            )
