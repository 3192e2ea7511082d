"""A stack as one place in the script."""

import os
from collections.abc import Sequence

from .frames import Frame


def short_place(frames: Sequence[Frame]) -> str:
    """Return "file:line" of the innermost frame of the user's code, or failing that of any code."""
    candidates = [frame for frame in frames if frame.user] or frames
    return place_of(candidates[-1]) if candidates else ""


def place_of(frame: Frame | None) -> str:
    return f"{os.path.basename(frame.file)}:{frame.line}" if frame else ""
