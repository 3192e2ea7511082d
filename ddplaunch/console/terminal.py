"""On a terminal, finished lines scroll by, and under them each source keeps the rows that it redraws.

A progress bar moves the cursor as if it had the screen to itself. So each source draws in a pane of its own, and the
screen is repainted from those. What a pane cannot hold, such as a prompt or a full-screen program, is passed through.
"""

import re

from .lines import Console, Source
from .pane import Pane, PaneLine, width_of

_TAKES_THE_SCREEN = re.compile(rb"\x1b(?:\[(?:[\d;]*[HfdrsunSTLM]|[123]J|\?(?:1049|1047|47)[hl])|[78Mc])")
_LONGEST_REDRAWN = 4096
_ERASE_DOWN, _ERASE_LINE, _SAVE_CURSOR, _RESTORE_CURSOR = b"\r\x1b[J", b"\r\x1b[K", b"\x1b7", b"\x1b8"


def _up(rows: int) -> bytes:
    return b"\x1b[%dA" % rows if rows else b""


class TerminalConsole(Console):
    """A `Console` that remembers what is on the screen. Call `step_aside` before another program writes there."""

    columns, rows = 80, 24

    def __init__(self) -> None:
        super().__init__()
        self._panes: dict[Source, Pane] = {}
        self._settled: list[PaneLine] = []  # finished rows that may still be on the screen
        self._live: list[PaneLine] = []
        self._painted = [b""]  # the text of the settled and the live rows; the cursor is at its end

    def render(self, source: Source, data: bytes) -> bytes:
        if self._open is source:
            return super().render(source, data)
        self._notice_prompt()
        lead = self._end_line() if self._open is not source else b""
        pane = self._panes.setdefault(source, Pane(source, self._take_back))
        unfinished = len(data.rpartition(b"\n")[2].rpartition(b"\r")[2]) + len(pane.current.layers[-1])
        if self._open or source.is_prompting() or unfinished > _LONGEST_REDRAWN or _TAKES_THE_SCREEN.search(data):
            return lead + self._hand_over(source) + super().render(source, data)
        if source.was_cut:
            data, source.was_cut = data.removeprefix(b"\n"), False
        lead += pane.feed(data)
        self._settled += pane.settle()
        return lead + self._paint(self._live_rows())

    def retire(self, source: Source) -> bytes:
        """Leave the last rows of a source that has ended on the screen, as they are."""
        pane = self._panes.pop(source, None)
        if self._open is source:
            return self._end_line()
        rows = pane.close() if pane else []
        self._settled += rows
        is_changed = rows or any(row.source is source for row in self._live)
        return self._end_line() + self._paint(self._live_rows()) if is_changed else b""

    def step_aside(self) -> bytes:
        line_end = self._end_line() or (b"\n" if self._painted[-1] else b"")
        self._settled, self._live, self._painted = [], [], [b""]
        return line_end

    def _notice_prompt(self) -> None:
        """A rank is found to be at a prompt only after it has shown it, and the user may have typed since."""
        if self._live and (source := self._live[-1].source).is_prompting():
            del self._panes[source]
            self._open, self._settled, self._live, self._painted = source, [], [], [b""]

    def _hand_over(self, source: Source) -> bytes:
        """Leave the cursor where the source believes it is, with no other source's live rows in the way."""
        pane = self._panes.pop(source)
        if self._open:
            return b""
        shown = self._paint(pane.shown)
        self._open = source if pane.shown else None
        self._settled, self._live, self._painted = [], [], [b""]
        return shown

    def _live_rows(self) -> list[PaneLine]:
        # Text that was never redrawn may be a question, so it comes last, where the cursor is.
        panes = sorted(self._panes.values(), key=lambda pane: (pane.may_be_a_prompt, pane.source.order))
        rows = [row for pane in panes for row in pane.shown]
        while len(rows) > 1 and self._height([row.text for row in rows]) >= self.rows:
            rows.pop()
        return rows

    def _take_back(self, source: Source) -> PaneLine:
        for index in reversed(range(len(self._settled))):
            if self._settled[index].source is source:
                is_on_screen = self._height(self._painted[index:]) <= self.rows
                return self._settled.pop(index) if is_on_screen else PaneLine(source)
        return PaneLine(source)

    def _height(self, texts: list[bytes]) -> int:
        widths = (max(map(width_of, text.split(b"\r"))) for text in texts)
        return sum(max(width - 1, 0) // self.columns + 1 for width in widths)

    def _paint(self, live: list[PaneLine]) -> bytes:
        old, new = self._painted, [row.text for row in self._settled] + ([row.text for row in live] or [b""])
        scrolled = max(len(self._settled) - self.rows, 0)
        self._settled, self._live, self._painted = self._settled[scrolled:], live, new[scrolled:]
        last = min(len(old), len(new)) - 1
        first = next((index for index in range(last) if old[index] != new[index]), last)
        if first == len(old) - 1 and new[first].startswith(old[first]):
            return b"\n".join(new[first:])[len(old[first]) :]
        up = _up(self._height(old[first:]) - 1)
        if old[first + 1 :] == new[first + 1 :] != [] and self._height([old[first], new[first]]) == 2:
            return _SAVE_CURSOR + up + _ERASE_LINE + new[first] + _RESTORE_CURSOR
        return up + _ERASE_DOWN + b"\n".join(new[first:])
