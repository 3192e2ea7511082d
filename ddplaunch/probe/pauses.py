"""Tells what a GPU does in a long pause of its host, when the step has no marks (device_marks.py) to say so."""

from typing import Literal

from . import recorder

_LONG = 1.0  # by then a GPU whose steps are short has seldom anything left to do
_STILL = 0.25  # longer than a short step and a round of NCCL's watchdog, which notes what has finished
_WORTH_A_LOOK = 0.1


class Pauses:
    def __init__(self) -> None:
        self._seen: tuple[float, list[tuple[int, int]]] | None = None
        self._seen_first_at = 0.0

    def look(self, began: float, now: float) -> Literal["waiting", "idle"] | None:
        """`began` is when the host last passed a hook. None unless the GPU has come to rest too."""
        if now - began < _WORTH_A_LOOK:
            return None
        statuses = [] if recorder.waits_on_host() else recorder.statuses(only_nccl=True)
        if (began, statuses) != self._seen:
            self._seen, self._seen_first_at = (began, statuses), now
        if now - began < _LONG or now - self._seen_first_at < _STILL:
            return None
        return "waiting" if any(entered != finished for entered, finished in statuses) else "idle"
