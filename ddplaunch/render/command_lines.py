"""Shortens a command line to a width, and keeps the parts that tell it from other commands."""

import os
import shlex
from collections import Counter
from collections.abc import Sequence

from ..words import plain
from .screen import clip

_GAP = "..."


def _parts(words: Sequence[str]) -> list[str]:
    """Split a command into the parts that are kept or dropped whole. A flag and its value are one part."""
    parts: list[str] = []
    for previous, word in zip(["", *words], words, strict=False):
        is_value = (
            previous.startswith("-") and "=" not in previous and not (word.startswith("--") or word.endswith(".py"))
        )
        text = plain(shlex.quote(os.path.basename(word) if os.path.isabs(word) and word.endswith(".py") else word))
        parts.append(f"{parts.pop()} {text}" if is_value else text)
    return [part.replace("\n", " ") for part in parts]


def _joined(parts: Sequence[str], kept: set[int]) -> str:
    shown = [part if at in kept else _GAP for at, part in enumerate(parts) if at in kept or at - 1 in kept]
    return " ".join(shown)


def _where_it_differs(part: str, others: Sequence[str], width: int) -> str:
    if len(part) <= width:
        return part
    prefixes = (os.path.commonprefix([part[:1000], other]) for other in others if other != part)  # noqa: RUF071
    shared = max(map(len, prefixes), default=0)
    start = min(max(shared - width // 3, 0), len(part) - width + len(_GAP))
    return clip(_GAP + part[start:] if start else part, width)


def short_command(words: Sequence[str], others: Sequence[Sequence[str]], width: int) -> str:
    """Fit a command into `width`, keeping what tells it from `others`, the commands that are shown beside it."""
    parts, rest = _parts(words), [_parts(other) for other in others if list(other) != list(words)]
    if len(" ".join(parts)) <= width:
        return " ".join(parts)
    sharing = Counter(part for other in rest for part in set(other))
    nearest = max(rest, key=lambda other: len(set(other) & set(parts)), default=parts)

    def importance(at: int) -> tuple[bool, bool, int]:
        return parts[at] in nearest or parts[at].startswith("--name"), not parts[at].endswith(".py"), sharing[parts[at]]

    first, *following = sorted(range(len(parts)), key=importance)
    parts[first], kept = _where_it_differs(parts[first], nearest, max(width - len(_GAP) - 1, 8)), {first}
    for at in following:
        if len(_joined(parts, kept | {at})) <= width:
            kept.add(at)
    return _joined(parts, kept)
