"""Tells a transfer of data from chatter, such as a log or a heartbeat, by how many bytes are moved."""

from dataclasses import dataclass

_CHATTER = 10_000  # bytes a second
_BULK = 32_000  # bytes beyond the chatter that make a transfer


@dataclass
class BulkMeter:
    """Adds up the bytes that one process moves beyond the rate of chatter."""

    excess: float = 0.0

    def is_bulk(self, moved: int, seconds: float) -> bool:
        """`moved` is what came in the `seconds` since the last call. A slow transfer adds up over several."""
        self.excess = max(self.excess + moved - _CHATTER * seconds, 0.0)
        if self.excess < _BULK:
            return False
        self.excess = 0.0
        return True
