"""How far the GPU has got, sampled at the same instants in every rank of a host.

The host runs ahead of its GPU, so where the host waits says nothing about which rank the others wait for.
"""

import math

from ..protocol import counters

_TICK = 0.25
_TOLERANCE = 0.2  # of a position, which is half a step


def _time_of(tick: int) -> float:
    return tick * _TICK + tick * tick % 97 / 1000  # uneven, so that samples do not lock onto the step's rhythm


def _latest_tick(now: float) -> int:
    tick = int(now / _TICK)
    return tick if _time_of(tick) <= now else tick - 1


def milliseconds_to_next_tick(now: float) -> int:
    return math.ceil((_time_of(_latest_tick(now) + 1) - now) * 1000)


def samples(page: counters.CounterPage) -> dict[int, int]:
    """Positions by tick."""
    ring = page.values[counters.PACE]
    return {int(tick): int(position) for tick, position in zip(ring[::2], ring[1::2], strict=True) if tick}


class Pace:
    def __init__(self) -> None:
        self._tick = self._position = 0

    def note(self, page: counters.CounterPage, position: int, now: float) -> None:
        tick = _latest_tick(now)
        if tick == self._tick:
            return
        rate = (position - self._position) / ((tick - self._tick) * _TICK)
        self._tick, self._position = tick, position
        # A thread that had to wait for the GIL would see its rank as further on than it was.
        is_timely = (now - _time_of(tick)) * rate < _TOLERANCE
        slot = counters.PACE.start + 2 * (tick % counters.PACE_SAMPLES)
        page.values[slot], page.values[slot + 1] = tick * is_timely, position
