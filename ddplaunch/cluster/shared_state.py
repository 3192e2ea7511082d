"""The keys that nodes share in torch's store during one attempt.

At rest each node writes its own heartbeat and reads its neighbour's, so its traffic does not grow with the job.
Views are written only by nodes with something to tell, and read only by the judge.
"""

import json
from dataclasses import dataclass
from typing import Any

from ..protocol.wire import Message, dumps

NOTHING = b"-"
_NOTICES = ["decision", "inquiry", "changes"]


@dataclass
class News:
    decision: Message | None
    inquiry: Message | None
    changes: bytes
    neighbour_beat: bytes


def _parsed(value: bytes) -> Any:
    return None if value == NOTHING else json.loads(value)


class SharedState:
    def __init__(self, store: Any, node: int, nodes: int) -> None:
        self.store, self.node, self.nodes = store, node, nodes
        self.neighbour = (node + 1) % nodes
        self._ticket = 0
        self._collected: list[bytes] = [NOTHING] * nodes

    def _of_all(self, kind: str) -> list[str]:
        return [f"{kind}/{node}" for node in range(self.nodes)]

    def open(self) -> None:
        """By node 0, before any other use: reading a key that is missing would block."""
        keys = ["decision", "inquiry", "lost", *self._of_all("views")]
        self.store.multi_set(keys, [NOTHING] * len(keys))
        for counter in ["changes", *self._of_all("beat")]:
            self.store.add(counter, 0)

    def introduce(self, member: Message) -> None:
        self.store.set(f"member/{self.node}", dumps(member))

    def members(self) -> list[Message]:
        return [json.loads(member) for member in self.store.multi_get(self._of_all("member"))]

    def beat(self) -> None:
        self.store.add(f"beat/{self.node}", 1)

    def beats(self) -> list[bytes]:
        return list(self.store.multi_get(self._of_all("beat")))

    def poll(self) -> News:
        decision, inquiry, changes, beat = self.store.multi_get([*_NOTICES, f"beat/{self.neighbour}"])
        return News(_parsed(decision), _parsed(inquiry), changes, beat)

    def publish(self, views: Message) -> None:
        """The store's order of arrival ranks the nodes' first failures: their clocks cannot."""
        if views["has_ended"] and not self._ticket:
            self._ticket = self.store.add("tickets", 1)
        self.store.set(f"views/{self.node}", dumps(views | {"ticket": self._ticket}))
        self.store.add("changes", 1)

    def collect(self) -> dict[int, Message]:
        """The views that have changed since the last call, by node."""
        earlier, self._collected = self._collected, list(self.store.multi_get(self._of_all("views")))
        return {node: json.loads(views) for node, views in enumerate(self._collected) if views != earlier[node]}

    def inquire(self, inquiry: Message) -> None:
        self.store.set("inquiry", dumps(inquiry))

    def propose(self, decision: Message) -> None:
        """The first proposal stands."""
        try:
            self.store.compare_set("decision", NOTHING.decode(), dumps(decision))
        except RuntimeError:  # etcd's store has none. There, a proposer that dies between these two calls blocks all
            if self.store.add("proposals", 1) == 1:
                self.store.set("decision", dumps(decision))

    def declare_lost(self, nodes: list[int]) -> None:
        """After the decision, which can no longer say so."""
        self.store.set("lost", dumps(nodes))

    def lost(self) -> list[int]:
        return list(_parsed(self.store.get("lost")) or [])

    def sign_off(self, count: int = 1) -> int:
        return int(self.store.add("signed_off", count))
