"""Filters output for a stored log: of each row that a progress bar redraws, only the last state is kept."""

import re

from .lines import Source
from .pane import Pane, PaneLine

_REDRAWS = re.compile(rb"\r(?!\n)|\x1b\[\d*[AF]")
_LONGEST_HELD = 1 << 16
_PIECES_OF_A_REDRAW, _DEEPEST = 4, 4  # the writes in one redraw of an inner bar, and how deep bars may nest


class LastStates:
    """The filter for one stream. It holds back rows that may still change, so call `close` to get the last ones."""

    def __init__(self) -> None:
        self._pane: Pane | None = None  # None unless some row may still change
        self._left: list[PaneLine] = []  # bars that the cursor has gone down from, and may come back to
        self._pieces_since = 0

    def _take_back(self, source: Source) -> PaneLine:
        return self._left.pop() if self._left else PaneLine(source)

    def feed(self, data: bytes) -> bytes:
        if self._pane is None:
            if not ((b"\r" in data or b"\x1b" in data) and _REDRAWS.search(data)):
                return data
            self._pane = Pane(Source(), self._take_back)
        self._pane.feed(data)
        rows = self._pane.settle()
        self._left, self._pieces_since = self._left + rows, 0 if rows else self._pieces_since + 1
        may_come_back = (
            all(row.was_redrawn or row.is_blank for row in rows) and self._pieces_since < _PIECES_OF_A_REDRAW
        )
        settled = b""
        if not may_come_back or len(self._left) > _DEEPEST:
            settled, self._left = _lines(self._left), []
        is_idle = len(self._pane.rows) == 1 and self._pane.current.is_untouched and not self._left
        is_too_long = sum(len(row.text) + 1 for row in self._pane.rows) > _LONGEST_HELD
        return settled + self.close() if is_idle or is_too_long else settled

    def close(self) -> bytes:
        rows, self._left, self._pane = self._left + (self._pane.close() if self._pane else []), [], None
        return _lines(rows)


def _lines(rows: list[PaneLine]) -> bytes:
    kept = (row for row in rows if not (row.was_redrawn and row.is_blank))
    return b"".join(row.text.rpartition(b"\r")[2] + b"\n" for row in kept)
