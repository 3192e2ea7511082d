"""What a fact comes to in words."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..protocol.frames import Frame
from .screen import plain


class Words(NamedTuple):
    summary: str = ""  # used if the fact comes first
    details: Sequence[str] = ()  # one that begins with two spaces is quoted, and keeps its shape
    fixes: Sequence[str] = ()
    is_a_detail_too: bool = False  # the summary is, where the fact does not come first


def at_place(place: str) -> str:
    return f" at {place}" if place else ""


def name_step(step: int, update: int | None) -> str:
    return f"step {step}" if update in (None, step) else f"update {update}, backward pass {step}"


def frame_line(frame: Frame) -> str:
    name = os.path.basename(frame.file) if frame.user else frame.file.rpartition("-packages/")[2]
    name = re.sub(r"^/.*/python3\.\d+/", "", name)
    function = "" if frame.function == "<module>" else f" in {frame.function}"
    return plain(f"{name}:{frame.line}{function}  {frame.code}").rstrip()
