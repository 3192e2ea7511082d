"""Lays the output of many sources on one console so that their lines never mix. Bytes in, bytes out."""

import re
from collections.abc import Callable
from dataclasses import dataclass

_ESCAPES = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_LONE_RETURN = re.compile(rb"\r(?![\r\n]|$)")
_ERASE_LINE = b"\r\x1b[K"
_LONGEST_REDRAWN = 4096


@dataclass(eq=False)
class Source:
    prefix: bytes = b""
    unfinished: bytes = b""  # what is on the screen of its current line
    is_prompting: Callable[[], bool] = bool  # then the user's typing moves the cursor, and the line cannot be redrawn
    was_cut: bool = False  # we ended that line for it


class Console:
    def __init__(self, columns: int = 0) -> None:
        self.columns = columns  # 0 where it is not a terminal
        self._open: Source | None = None  # whose unfinished line the cursor is on

    def render(self, source: Source, data: bytes) -> bytes:
        """On a terminal an unfinished line, a progress bar say, is lifted off and put back under the newcomer's."""
        lead, lifted = b"", None
        if self._open and self._open is not source:
            lifted = self._open if self._fits(self._open) else None
            lead = _ERASE_LINE if lifted else self._end_line()
            self._open = None
        if source.was_cut:
            data, source.was_cut = data.removeprefix(b"\n"), False
        shown = lead + self._continue(source, data)
        return shown + self._continue(lifted, b"") if lifted and not self._open else shown

    def retire(self, source: Source) -> bytes:
        """It has ended. On a terminal its last line stays where it is; into a pipe nothing is added."""
        return self._end_line() if self.columns and self._open is source else b""

    def _end_line(self) -> bytes:
        source, self._open = self._open, None
        if source is None:
            return b""
        source.unfinished, source.was_cut = b"", True
        return b"\n"

    def _fits(self, source: Source) -> bool:
        visible = _ESCAPES.sub(b"", source.prefix + source.unfinished).decode(errors="replace")
        return len(visible) <= self.columns and not source.is_prompting()

    def _continue(self, source: Source, data: bytes) -> bytes:
        starts_line = self._open is not source
        if starts_line:
            data, source.unfinished = source.unfinished + data, b""
        if not data:
            return b""
        is_finished = data.endswith(b"\n")
        after_return = not starts_line and source.unfinished.endswith(b"\r") and data[:1] not in b"\r\n"
        self._open = None if is_finished else source
        line = b"" if is_finished else (source.unfinished + data[-_LONGEST_REDRAWN:]).rpartition(b"\n")[2]
        source.unfinished = line[line.rfind(b"\r", 0, -1) + 1 :][-_LONGEST_REDRAWN:]
        if not source.prefix:
            return data
        body = (data[:-1] if is_finished else data).replace(b"\n", b"\n" + source.prefix)
        if b"\r" in body:
            body = _LONE_RETURN.sub(lambda _: b"\r" + source.prefix, body)
        return source.prefix * (starts_line or after_return) + body + b"\n" * is_finished
