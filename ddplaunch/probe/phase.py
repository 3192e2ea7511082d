"""`ddplaunch.phase()`, as marks in the rank's page."""

import math

from ..protocol import counters


class ScriptPhase:
    """A named phase of the script. It begins when it is made, so that it works with or without `with`."""

    def __init__(self, page: counters.CounterPage, name: str, limit: float | None) -> None:
        values = page.values
        self._page = page
        self._outer = page.phase, values[counters.PHASE_LIMIT], values[counters.PHASE_ENDS_AFTER]
        steps = values[counters.BEATS] + values[counters.BACKWARDS]
        self._set(name, limit or math.inf, steps if limit is None else math.inf)

    def _set(self, name: str, limit: float, ends_after: float) -> None:
        values = self._page.values
        self._page.phase, values[counters.PHASE_LIMIT], values[counters.PHASE_ENDS_AFTER] = name, limit, ends_after
        values[counters.OWN_WORK] += 1

    def __enter__(self) -> None:
        self._page.values[counters.PHASE_ENDS_AFTER] = math.inf

    def __exit__(self, *_: object) -> None:
        self._set(*self._outer)
