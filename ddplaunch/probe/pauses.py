"""Tells what a GPU does in a long pause of its host, when the step has no marks (device_marks.py) to say so."""

from collections.abc import Callable
from typing import Literal

from .torch_api.recorder import Status

_LONG = 1.0  # by then a GPU whose steps are short has seldom anything left to do
_STILL = 0.25  # longer than a short step and a round of NCCL's watchdog, which notes what has finished
_WORTH_A_LOOK = 0.1

Statuses = list[Status]  # of each group whose latest call was a collective


class Pauses:
    def __init__(self, statuses: Callable[[], Statuses]) -> None:
        self._statuses = statuses
        self._began = self._seen_first_at = 0.0
        self._seen: Statuses | None = None

    def look(self, began: float, now: float) -> Literal["waiting", "own"] | None:
        """`began` is when the host last passed a hook. None while the GPU may be catching up on earlier steps.

        The pause is the rank's "own" if its GPU is at rest, or if its host goes on to further collectives.
        """
        if now - began < _WORTH_A_LOOK:
            return None
        before, statuses = self._seen if began == self._began else None, self._statuses()
        if statuses != before:
            self._began, self._seen, self._seen_first_at = began, statuses, now
        if now - began < _LONG:
            return None
        if before is not None and [entered for entered, _ in before] != [entered for entered, _ in statuses]:
            return "own"
        if now - self._seen_first_at < _STILL:
            return None
        return "waiting" if any(finished < entered for entered, finished in statuses) else "own"
