"""What a fact comes to in words."""

from collections.abc import Sequence
from typing import NamedTuple


class Words(NamedTuple):
    summary: str = ""  # used if the fact comes first
    details: Sequence[str] = ()  # one that begins with two spaces is quoted, and keeps its shape
    fixes: Sequence[str] = ()
    is_a_detail_too: bool = False  # the summary is, where the fact does not come first


def at_place(place: str) -> str:
    return f" at {place}" if place else ""
