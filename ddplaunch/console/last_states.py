"""For a stored log: of each row that a progress bar redraws, only the last state. Bytes in, bytes out."""

import re

from .lines import Source
from .pane import Pane, Row

_REDRAWS = re.compile(rb"\r(?!\n)|\x1b\[\d*[AF]")
_LONGEST_HELD = 1 << 16


class LastStates:
    def __init__(self) -> None:
        self._pane: Pane | None = None  # while some row may still change

    def feed(self, data: bytes) -> bytes:
        if self._pane is None:
            if not ((b"\r" in data or b"\x1b" in data) and _REDRAWS.search(data)):
                return data
            self._pane = Pane(Source(), Row)
        self._pane.feed(data)
        settled = _lines(self._pane.settle())
        is_idle = len(self._pane.rows) == 1 and self._pane.current.is_untouched
        is_too_long = sum(len(row.text) for row in self._pane.rows) > _LONGEST_HELD
        return settled + self.close() if is_idle or is_too_long else settled

    def close(self) -> bytes:
        pane, self._pane = self._pane, None
        return _lines(pane.close()) if pane else b""


def _lines(rows: list[Row]) -> bytes:
    kept = (row for row in rows if not (row.was_redrawn and row.is_blank))
    return b"".join(row.text.rpartition(b"\r")[2] + b"\n" for row in kept)
