"""Says how far a run has got, if it takes more than a moment."""

import time

from ..protocol import rehearsal
from ..protocol.rehearsal import UNLIMITED, Cycle

_LEAST_GAP, _GAP_AS_A_SHARE = 2.0, 0.2  # the least time between lines: in seconds, and as a share of the time trained


class Progress:
    """Follows rank 0's count of updates in one run, and spaces out the lines that report it."""

    def __init__(self, folder: str) -> None:
        self._folder, self._updates = folder, 0
        self._first_at = self._due = 0.0

    def news(self) -> str:
        """Return a line to show, or "" if none is due."""
        now = time.monotonic()
        cycle = rehearsal.read(self._folder, "cycle-0", Cycle) if now >= self._due else None
        if cycle is None or cycle.updates == self._updates:
            return ""
        is_first, self._updates = not self._updates, cycle.updates
        self._first_at = self._first_at or now
        self._due = now + max(_LEAST_GAP, _GAP_AS_A_SHARE * (now - self._first_at))
        of = f" of {cycle.limit}" if cycle.updates <= cycle.limit < UNLIMITED else ""
        return "" if is_first else f"update {cycle.updates}{of}"
