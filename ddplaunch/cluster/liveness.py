"""Which nodes have gone silent, by our own clock alone. No I/O."""

from collections.abc import Mapping

from ..protocol.cluster import SUSPECT_AFTER

GONE = b"gone"  # the last beat of a node that node 0 has released


class Heartbeats:
    """When each node's heartbeat last changed. Only one thread enters it, and must call `see` often."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[object, float]] = {}
        self._looked_at: float | None = None

    def see(self, beats: Mapping[int, object], now: float) -> None:
        if self._looked_at is not None and now - self._looked_at > SUSPECT_AFTER:
            self._last = {}  # this node was stalled itself, so the gap says nothing about the others
        self._looked_at = now
        for node, beat in beats.items():
            if beat == GONE:
                self._last.pop(node, None)
            elif node not in self._last or self._last[node][0] != beat:
                self._last[node] = beat, now

    def silent(self, seconds: float, now: float) -> list[int]:
        return sorted(node for node, (_, changed_at) in self._last.items() if now - changed_at >= seconds)
