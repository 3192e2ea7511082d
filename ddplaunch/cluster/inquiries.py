"""Carries a question from any node to all, and their answers back; and node 0's warnings to the others."""

import time

from ..protocol import cluster
from ..protocol.codec import Message, dumps, loads
from .shared_state import NOTHING, RING, SharedState


class Inquiries:
    def __init__(self, shared: SharedState) -> None:
        self._shared, self._store = shared, shared.store
        self._heard = 0
        self._slots: dict[tuple[int, int], int] = {}  # of the inquiries that our supervisor has yet to answer
        self._own: dict[int, tuple[int, float]] = {}  # by number: the slot, and when to give up

    def send(self, message: cluster.Inquiry | cluster.Announcement) -> None:
        serial = self._store.add("notices_begun", 1)
        slot = serial % RING
        if isinstance(message, cluster.Inquiry):
            keys = [f"reply/{slot}/{node}" for node in range(self._shared.nodes)]
            self._store.multi_set(keys, [NOTHING] * len(keys))
            self._store.add(f"replies/{slot}", -self._store.add(f"replies/{slot}", 0))
            self._own[message.number] = slot, time.monotonic() + message.patience
        self._store.set(f"notice/{slot}", dumps(cluster.Notice(serial, message)))
        self._store.add("notices", 1)

    def reply(self, reply: cluster.Reply) -> None:
        if (slot := self._slots.pop((reply.node, reply.number), None)) is not None:
            self._store.set(f"reply/{slot}/{self._shared.node}", dumps(reply))
            self._store.add(f"replies/{slot}", 1)

    def news(self, notices: int) -> list[Message]:
        found: list[Message] = []
        for serial in range(max(self._heard, notices - RING) + 1, notices + 1):
            text = self._store.get(f"notice/{serial % RING}")
            if text == NOTHING or (notice := loads(cluster.Notice, text)).serial < serial:
                break  # another node is still writing it
            self._heard = serial
            found.append(notice.message)
            if isinstance(notice.message, cluster.Inquiry):
                self._slots[notice.message.node, notice.message.number] = serial % RING
        for number, (slot, deadline) in list(self._own.items()):
            if self._store.add(f"replies/{slot}", 0) >= self._shared.nodes or time.monotonic() > deadline:
                del self._own[number]
                found.append(self._collect(number, slot))
        return found

    def _collect(self, number: int, slot: int) -> cluster.Replies:
        texts = self._store.multi_get([f"reply/{slot}/{node}" for node in range(self._shared.nodes)])
        replies = {node: loads(cluster.Reply, text) for node, text in enumerate(texts) if text != NOTHING}
        asked = self._shared.node, number
        return cluster.Replies(
            number, {node: each.answer for node, each in replies.items() if (each.node, each.number) == asked}
        )
