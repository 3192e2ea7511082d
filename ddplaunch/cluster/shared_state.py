"""The keys that nodes share in torch's store during one attempt.

Each node writes its own heartbeat and summary, and reads its neighbour's heartbeat, so its traffic does not grow with
the job. Node 0 alone reads the others' views, and only those that have changed. Node 0 alone also reads every member,
and tells the others only the job's shape: the members with most host names left out.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from ..protocol.cluster import Decision, EvidenceRequest, Member, NodeView
from ..protocol.codec import dumps, loads
from ..protocol.observations import RankView
from .liveness import GONE

NOTHING = b"-"
RING = 16  # notices reuse their keys, so that a `top` that is left open does not fill the store


@dataclass
class News:
    """What one poll of the store has found."""

    decision: Decision | None
    request: EvidenceRequest | None
    changes: bytes  # a counter that rises whenever any node publishes a view
    beats: dict[int, bytes]  # the neighbour's heartbeat, by its node
    notices: int  # how many have been written so far


@dataclass
class _Published:
    view: NodeView  # without its details, which have a key of their own
    details_version: int


@dataclass
class _Alike:
    """A run of consecutive nodes whose members differ only in their hosts."""

    count: int
    member: Member


def _told_apart(members: list[Member]) -> list[Member]:
    namesakes = Counter(member.host for member in members)
    return [
        replace(member, host=f"{member.host} (node {node})") if namesakes[member.host] > 1 else member
        for node, member in enumerate(members)
    ]


class SharedState:
    """One node's access to these keys. Only one thread enters it, and any call may block or raise a store's error."""

    def __init__(self, store: Any, node: int, nodes: int) -> None:
        self.store, self.node, self.nodes = store, node, nodes
        self.neighbour = (node + 1) % nodes
        self.released: list[int] = []  # the nodes that node 0 had let go, as of the last poll
        self._failure_order = self._version = self._details_version = 0
        self._seen_versions = [NOTHING] * nodes
        self._seen_details = [0] * nodes

    def _of_all(self, kind: str) -> list[str]:
        return [f"{kind}/{node}" for node in range(self.nodes)]

    def open(self) -> None:
        """Create the keys. Node 0 calls this before any other use, since reading a missing key blocks."""
        notices = [f"notice/{slot}" for slot in range(RING)]
        keys = ["decision", "request", "released", "lost", *self._of_all("version"), *notices]
        self.store.multi_set(keys, [NOTHING] * len(keys))
        for counter in ["changes", "notices", *self._of_all("beat")]:
            self.store.add(counter, 0)

    def introduce(self, member: Member) -> None:
        self.store.set(f"member/{self.node}", dumps(member))

    def member(self, node: int) -> Member:
        return loads(Member, self.store.get(f"member/{node}"))

    def tell_shape(self) -> list[Member]:
        """Publish the job's shape, and return all members. Node 0 calls this, and waits for every introduction."""
        members = _told_apart([loads(Member, text) for text in self.store.multi_get(self._of_all("member"))])
        nameless = (member if member.hosts_store else replace(member, host="") for member in members[1:])
        shape = [_Alike(1, members[0])]
        shape += [_Alike(len(list(run)), member) for member, run in itertools.groupby(nameless)]
        self.store.multi_set([*self._of_all("host"), "shape"], [*(member.host for member in members), dumps(shape)])
        return members

    def hear_shape(self) -> list[Member]:
        """Wait for node 0's `tell_shape`, and return the members. All other nodes call this."""
        shape = loads(list[_Alike], self.store.get("shape"))
        members = [alike.member for alike in shape for _ in range(alike.count)]
        members[self.node] = replace(members[self.node], host=self.hosts([self.node])[0])
        return members

    def hosts(self, nodes: list[int]) -> list[str]:
        return [host.decode() for host in self._get_of(nodes, "host").values()]

    def beat(self) -> None:
        self.store.add(f"beat/{self.node}", 1)

    def beats(self) -> list[bytes]:
        return list(self.store.multi_get(self._of_all("beat")))

    def poll(self) -> News:
        keys = ["decision", "request", "released", "changes", f"beat/{self.neighbour}", "notices"]
        decision, request, released, changes, beat, notices = self.store.multi_get(keys)
        self.released = [] if released == NOTHING else loads(list[int], released)
        beats = {self.neighbour: beat}
        if beat == GONE:  # the neighbour has left, so we watch the node that it watched
            self.neighbour = (self.neighbour + 1) % self.nodes
        return News(
            None if decision == NOTHING else loads(Decision, decision),
            None if request == NOTHING else loads(EvidenceRequest, request),
            changes,
            beats,
            int(notices),
        )

    def publish(self, view: NodeView) -> None:
        """Write this node's view. A counter in the store orders the nodes' first failures, as their clocks cannot."""
        if view.has_failure and not self._failure_order:
            self._failure_order = self.store.add("failures", 1)
        self._version += 1
        if view.details is not None:
            self._details_version = self._version
            self.store.set(f"details/{self.node}", dumps(view.details))
        summary = _Published(replace(view, details=None, failure_order=self._failure_order), self._details_version)
        self.store.multi_set([f"summary/{self.node}", f"version/{self.node}"], [dumps(summary), str(self._version)])
        self.store.add("changes", 1)

    def collect(self) -> dict[int, NodeView]:
        """Return the views that have changed since the last call, by node."""
        earlier, self._seen_versions = self._seen_versions, list(self.store.multi_get(self._of_all("version")))
        changed = [node for node in range(self.nodes) if self._seen_versions[node] != earlier[node]]
        published = {node: loads(_Published, text) for node, text in self._get_of(changed, "summary").items()}
        detailed = [node for node in changed if published[node].details_version != self._seen_details[node]]
        for node, text in self._get_of(detailed, "details").items():
            published[node].view.details = loads(list[RankView], text)
            self._seen_details[node] = published[node].details_version
        return {node: summary.view for node, summary in published.items()}

    def _get_of(self, nodes: list[int], kind: str) -> dict[int, bytes]:
        values = self.store.multi_get([f"{kind}/{node}" for node in nodes]) if nodes else []
        return dict(zip(nodes, values, strict=True))

    def ask(self, request: EvidenceRequest) -> None:
        self.store.set("request", dumps(request))

    def release(self, nodes: list[int]) -> None:
        self.store.set("released", dumps(nodes))

    def stop_beating(self) -> None:
        self.store.set(f"beat/{self.node}", GONE)

    def propose(self, decision: Decision) -> None:
        """Offer a decision for the job. The first that any node offers stands."""
        try:
            self.store.compare_set("decision", NOTHING.decode(), dumps(decision))
        except RuntimeError:  # etcd has no compare_set. There, a proposer that dies between two calls blocks all
            if self.store.add("proposals", 1) == 1:
                self.store.set("decision", dumps(decision))

    def declare_lost(self, nodes: list[int]) -> None:
        """Name the nodes that were lost after the decision, which cannot be changed any more."""
        self.store.set("lost", dumps(nodes))

    def lost(self) -> list[int]:
        lost = self.store.get("lost")
        return [] if lost == NOTHING else loads(list[int], lost)

    def sign_off(self) -> None:
        self.store.add("signed_off", 1)

    def count_signed_off(self) -> int:
        return int(self.store.add("signed_off", 0))
