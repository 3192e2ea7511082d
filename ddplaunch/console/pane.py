"""The rows that one source may still redraw, kept as a terminal of its own would keep them."""

import re
from collections.abc import Callable

from .lines import Source

_TOKENS = re.compile(rb"(\n|\r|\x1b\[\d*[ABEFGJK]|\x1b\[\?[\d;]*[hl]|\x1b\](?!8;)[^\x07\x1b]*\x07)")
_INVISIBLE = re.compile(rb"\x1b\[[0-9;?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)?|[\x00-\x08\x0b-\x1f]")
_HALF_AN_ESCAPE = re.compile(rb"\x1b(\[[\d;?]{0,30})?\Z")
_FARTHEST_MOVE = 500


def width_of(text: bytes) -> int:
    visible = _INVISIBLE.sub(b"", text).decode(errors="replace").expandtabs()
    if visible.isascii():
        return len(visible)
    from rich.cells import cell_len

    return cell_len(visible)


class PaneLine:
    """One line of a source's output, with what carriage returns have written over it."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.layers = [b""]  # each is written from the first column, over those before it
        self.was_redrawn = False

    @property
    def text(self) -> bytes:
        return b"\r".join(self.source.prefix + layer for layer in self.layers if layer) or self.source.prefix

    @property
    def is_blank(self) -> bool:
        return not _INVISIBLE.sub(b"", b"".join(self.layers)).strip()

    @property
    def is_untouched(self) -> bool:
        return self.layers == [b""] and not self.was_redrawn

    def write(self, text: bytes) -> None:
        *under, top = self.layers
        top += text
        self.layers = [*(layer for layer in under if width_of(layer) > width_of(top)), top]

    def go_to_start(self) -> None:
        self.was_redrawn = True
        if self.layers[-1]:
            self.layers.append(b"")


class Pane:
    """One source's rows and cursor. After `feed`, call `settle` to take out the rows that are finished."""

    def __init__(self, source: Source, take_back: Callable[[Source], PaneLine]) -> None:
        """`take_back` gives the last row that has been settled, when the cursor goes up to it."""
        self.source, self._take_back = source, take_back
        self.rows = [PaneLine(source)]
        self._cursor = 0
        self._reach = 0  # how many rows the cursor went up at the last redraw
        self._climbed = 0
        self._has_just_arrived = False  # a newline has moved the cursor, and nothing was written since
        self._held = b""

    @property
    def current(self) -> PaneLine:
        return self.rows[self._cursor]

    @property
    def shown(self) -> list[PaneLine]:
        """The rows to draw, without the empty ones that a bar's `position` leaves for other ranks."""
        used = [index for index, row in enumerate(self.rows) if not row.is_blank]
        return self.rows[used[0] : used[-1] + 1] if used else []

    @property
    def may_be_a_prompt(self) -> bool:
        return len(self.rows) == 1 and not self.current.was_redrawn

    def feed(self, data: bytes) -> bytes:
        """Apply output to the rows. Return the escapes that belong to no row, such as for a window's title."""
        data, self._held, passed_on = self._held + data, b"", b""
        if half := _HALF_AN_ESCAPE.search(data, max(len(data) - 40, 0)):
            data, self._held = data[: half.start()], half[0]
        for index, token in enumerate(_TOKENS.split(data)):
            if not index % 2:
                self._write(token)
            elif token == b"\n":
                self._down()
            elif token.startswith((b"\x1b[?", b"\x1b]")):
                passed_on += token
            else:
                self._control(token)
        return passed_on

    def _write(self, text: bytes) -> None:
        if text:
            if self._has_just_arrived:  # erase what a closed bar has left in this row
                self.current.layers = [b""]
            self._has_just_arrived = False
            self.current.write(text)

    def _down(self) -> None:
        self._cursor += 1
        if self._cursor == len(self.rows):
            self.rows.append(PaneLine(self.source))
        else:
            self.current.go_to_start()
        self._has_just_arrived, self._climbed = True, 0

    def _up(self) -> None:
        is_at_start = not self.current.layers[-1]
        if self._cursor:
            self._cursor -= 1
        else:
            self.rows.insert(0, self._take_back(self.source))
        if is_at_start:
            self.current.go_to_start()
        self._reach = self._climbed = self._climbed + 1

    def _control(self, token: bytes) -> None:
        command, number = token[-1:], min(int(token[2:-1][:9] or 0), _FARTHEST_MOVE)
        self._has_just_arrived = False
        if command in b"ABEF":
            move = self._up if command in b"AF" else self._down
            for _ in range(number or 1):
                move()
        if command in b"\rGF":
            self.current.go_to_start()
        elif command in b"KJ":
            self.current.layers = [b""] if number else self.current.layers[-1:]
        if command == b"J":
            del self.rows[self._cursor + 1 :]

    def settle(self) -> list[PaneLine]:
        """Remove and return the rows that the cursor has left behind."""
        if self._has_just_arrived and self.current.is_untouched:  # the source has gone on to ordinary lines
            self._reach = 0
        done = max(self._cursor - self._reach, 0)
        settled, self.rows, self._cursor = self.rows[:done], self.rows[done:], self._cursor - done
        return settled

    def close(self) -> list[PaneLine]:
        if self._has_just_arrived:
            del self.rows[self._cursor :]
        return self.shown
