"""Whether memory grows steadily toward its limit. No I/O; time is an argument."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

_SHORTEST_WATCH, _FEWEST_POINTS, _PARTS = 12.0, 8, 4
_LEAST_GROWTH = 16 << 20
# A trend is trusted for this many times as long as it was watched. A cache fills in the first epoch, and then stops.
_REACH, _REACH_IN_FIRST_EPOCH = 60, 3


class MemorySample(NamedTuple):
    at: float
    used: int
    is_first_epoch: bool = False


def _steady_rate(earlier: Sequence[MemorySample], watched: Sequence[MemorySample]) -> float:
    """Measure growth by the lowest point of each quarter, so that what comes and goes does not count."""
    size = len(watched) // _PARTS
    parts = [watched[len(watched) - size * back :][:size] for back in range(_PARTS, 0, -1)]
    floors = [min(point.used for point in part) for part in parts]
    rises, growth = [after - before for before, after in itertools.pairwise(floors)], floors[-1] - floors[0]
    is_steady = min(rises) > 0.5 * growth / len(rises) and rises[-1] > 0.7 * rises[0]
    is_going_on = watched[-1].used - min(floors[-1], watched[-size - 1].used) > 0.5 * rises[-1]
    # Workers that are made anew for each epoch may grow to the same height every time.
    is_new = floors[-1] > max((point.used for point in earlier), default=0) + growth / 2
    is_growth = growth >= _LEAST_GROWTH and is_steady and is_going_on and is_new
    return growth / (parts[-1][0].at - parts[0][0].at) if is_growth else 0.0


def threatening_rate(points: Sequence[MemorySample], free: int) -> tuple[float, int]:
    """Return the growth in bytes a second, and how many of the latest points show it. Both are 0 without a threat."""
    if not points:
        return 0.0, 0
    comparable = sum(point.is_first_epoch == points[-1].is_first_epoch for point in points)
    reach, count = _REACH_IN_FIRST_EPOCH if points[-1].is_first_epoch else _REACH, comparable
    while count >= _FEWEST_POINTS and (watch := points[-1].at - points[-count].at) >= _SHORTEST_WATCH:
        if (rate := _steady_rate(points[:-count], points[-count:])) and free / rate < reach * watch:
            return rate, count
        count = count * 3 // 4
    return 0.0, 0
