"""Lays the output of many sources into one stream so that their lines never mix. Bytes in, bytes out."""

import re
from collections.abc import Callable
from dataclasses import dataclass

_LONE_RETURN = re.compile(rb"\r(?![\r\n]|$)")


@dataclass(eq=False)
class Source:
    prefix: bytes = b""
    order: int = 0  # its place among the progress bars on a terminal
    is_prompting: Callable[[], bool] = bool  # at a prompt, typing moves the cursor, so the line cannot be redrawn
    was_cut: bool = False  # we ended its unfinished line with a newline


class Console:
    """Tracks whose line is unfinished on one output. The caller must write all bytes that it returns, in order."""

    columns = rows = 0  # the screen's size; 0 unless it is a terminal

    def __init__(self) -> None:
        self._open: Source | None = None  # the source whose unfinished line was written last
        self._ends_in_return = False

    def render(self, source: Source, data: bytes) -> bytes:
        lead = self._end_line() if self._open is not source else b""
        if source.was_cut:
            data, source.was_cut = data.removeprefix(b"\n"), False
        if not data:
            return lead
        is_finished = data.endswith(b"\n")
        starts_line = self._open is None or (self._ends_in_return and data[:1] not in b"\r\n")
        self._open, self._ends_in_return = None if is_finished else source, data.endswith(b"\r")
        if not source.prefix:
            return lead + data
        body = (data[:-1] if is_finished else data).replace(b"\n", b"\n" + source.prefix)
        if b"\r" in body:
            body = _LONE_RETURN.sub(lambda _: b"\r" + source.prefix, body)
        return lead + (source.prefix if starts_line else b"") + body + (b"\n" if is_finished else b"")

    def retire(self, source: Source) -> bytes:
        """Return what to write when a source has ended. Into a pipe, that is nothing."""
        return b""

    def step_aside(self) -> bytes:
        """End the unfinished line, since another program is about to write to the screen."""
        return self._end_line()

    def _end_line(self) -> bytes:
        source, self._open = self._open, None
        if source is None:
            return b""
        source.was_cut = True
        return b"\n"
