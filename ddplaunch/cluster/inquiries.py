"""Carries a question from any node to all, and their answers back; and node 0's warnings to the others.

Answers stay text here, since decoding those of a large job would keep the agent from its heartbeat.
"""

import itertools
import time

from ..protocol import cluster
from ..protocol.codec import Message, dumps, loads
from .shared_state import NOTHING, RING, SharedState


class Inquiries:
    """One node's notices and open questions in one attempt. Only the agent's main thread enters it."""

    def __init__(self, shared: SharedState) -> None:
        self._shared, self._store = shared, shared.store
        self._heard = 0  # the serial of the last notice that was read
        self._own: dict[str, tuple[int, float]] = {}  # the box for replies -> (our inquiry's number, its deadline)

    def _keys(self, box: str) -> list[str]:
        return [f"{box}/{node}" for node in range(self._shared.nodes)]

    def send(self, message: cluster.Inquiry | cluster.Announcement) -> None:
        if isinstance(message, cluster.Inquiry):
            boxes = (f"replies/{self._shared.node}/{number}" for number in itertools.count())
            box = message.box = next(box for box in boxes if box not in self._own)
            self._store.multi_set(self._keys(box), [NOTHING] * self._shared.nodes)
            self._store.add(f"{box}/count", -self._store.add(f"{box}/count", 0))
            self._own[box] = message.number, time.monotonic() + message.patience
        serial = self._store.add("notices_begun", 1)
        self._store.set(f"notice/{serial % RING}", dumps(cluster.Notice(serial, message)))
        self._store.add("notices", 1)

    def reply(self, reply: cluster.Reply) -> None:
        answer = dumps(reply.answer) if reply.answer else ""
        self._store.set(f"{reply.box}/{self._shared.node}", f"{reply.number} {answer}")
        self._store.add(f"{reply.box}/count", 1)

    def news(self, notices: int) -> list[Message]:
        """Return the unread notices, and the replies to each inquiry of ours that is complete or overdue."""
        found: list[Message] = []
        for serial in range(max(self._heard, notices - RING) + 1, notices + 1):
            text = self._store.get(f"notice/{serial % RING}")
            if text == NOTHING or (notice := loads(cluster.Notice, text)).serial < serial:
                break  # another node is still writing it
            self._heard = serial
            found.append(notice.message)
        present = self._shared.nodes - len(self._shared.released)
        for box, (number, deadline) in list(self._own.items()):
            if self._store.add(f"{box}/count", 0) >= present or time.monotonic() > deadline:
                del self._own[box]
                replies = (text.decode().partition(" ") for text in self._store.multi_get(self._keys(box)))
                answers = [text if asked == str(number) else "" for asked, _, text in replies]
                found.append(cluster.Replies(number, answers))
        return found
