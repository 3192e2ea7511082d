"""Shortens a traceback to the user's frames and the line that raised."""

import itertools
import re

from ..origins import is_user_file
from ..words import count, plain

_HEAD, _TAIL = 5, 20
_FRAME = re.compile(r'  File "(?P<file>.*)", line \d+.*(\n    .*)*')
_ENTRY = re.compile(rf"{_FRAME.pattern}|.+")


def _is_a_librarys(entry: str) -> bool:
    frame = _FRAME.match(entry)
    return frame is not None and ("-packages/" in frame["file"] or not is_user_file(frame["file"]))


def _without_libraries(entries: list[str]) -> list[str]:
    kept = []
    for is_a_librarys, run in itertools.groupby(entries, _is_a_librarys):
        *first, last = run
        is_worth_it = is_a_librarys and len(first) > 1
        kept += [f"  ... {count(len(first), 'frame')} in libraries ...", last] if is_worth_it else [*first, last]
    return kept


def traceback_lines(traceback: str, *, is_brief: bool = False) -> list[str]:
    """Return the lines to show. With `is_brief`, those are only the user's innermost frame and the exception."""
    text = "\n".join(line for line in plain(traceback).split("\n") if line.strip(" ^~"))
    entries = [found[0] for found in _ENTRY.finditer(text)]
    frames = [at for at, entry in enumerate(entries) if _FRAME.match(entry)]
    if is_brief and frames:
        own = [entries[at] for at in frames if not _is_a_librarys(entries[at])]
        entries = [*own[-1:], *entries[frames[-1] + 1 :]]
    lines = [line for entry in _without_libraries(entries) for line in entry.split("\n")]
    left_out = len(lines) - _HEAD - _TAIL
    if left_out > 1:
        lines[_HEAD:-_TAIL] = [f"  ... {left_out} more lines, in the report's JSON ..."]
    return lines
