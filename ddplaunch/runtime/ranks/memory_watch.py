"""Follows the host memory of this node's ranks with their workers, and /dev/shm, while they train."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ...checks.time.records import MemoryGrowth
from ...diagnose.memory import MemorySample, threatening_rate
from ...reaper import memory, tree
from ..loop import Loop
from ..reporting.output import Output
from .rank import Rank

_KEPT, _SHORTEST_GAP, _LONGEST_GAP = 720, 1.0, 30.0
# Looks may cost these shares of a rank's time, as they hold up its mmap calls. The first trend is wanted soon.
_FIRST_LOOKS, _FIRST_SHARE, _SHARE = 30, 0.02, 0.002


@dataclass
class _Look:
    at: float
    by_rank: list[int]
    shared: int
    is_first_epoch: bool
    cost: float  # seconds, for each rank


class MemoryWatch:
    """Keeps recent memory samples and reports growth. The loop enters it, and one thread at a time measures."""

    def __init__(self, loop: Loop, output: Output, tell: Callable[[MemoryGrowth, Rank], None]) -> None:
        self._loop, self._output, self._tell = loop, output, tell
        self._looks: deque[_Look] = deque(maxlen=_KEPT)
        self._ranks: list[Rank] = []
        self._began = self._due = 0.0
        self._steps = 0
        self._growing: set[tuple[str, Rank]] = set()

    def look_if_due(self, ranks: list[Rank], now: float) -> None:
        steps = sum(rank.steps for rank in ranks)
        is_training = steps != self._steps and all(rank.steps > 1 and not rank.view.ending for rank in ranks)
        if now < self._due or not is_training or not all(rank.view.alive for rank in ranks):
            return
        if ranks != self._ranks:
            self._ranks, self._began, self._looks = ranks, now, deque(maxlen=_KEPT)
        pids, is_first_epoch = [rank.view.pid for rank in ranks], any(rank.epochs == 1 for rank in ranks)
        self._steps, self._due = steps, float("inf")

        def measure() -> _Look:
            began = time.thread_time()
            families = ([pid, *(process.pid for process in tree.descendants(pid))] for pid in pids)
            used = [sum(map(memory.own_share, family)) for family in families]
            return _Look(now, used, memory.shared_memory()[0], is_first_epoch, (time.thread_time() - began) / len(pids))

        self._loop.in_thread(measure, self._output.shielded("watching memory")(self._take))

    def _take(self, look: _Look | None) -> None:
        if look is None:  # the measurement has failed, and the next may not
            self._due = time.monotonic() + _SHORTEST_GAP
            return
        gap = min(max((look.at - self._began) / 60, _SHORTEST_GAP), _LONGEST_GAP)
        self._due = look.at + max(gap, look.cost / (_FIRST_SHARE if len(self._looks) < _FIRST_LOOKS else _SHARE))
        if not all(look.by_rank) or any(rank.view.ending for rank in self._ranks):
            return
        self._looks.append(look)
        free, limit, is_cgroups = memory.headroom()
        rate, count = threatening_rate(
            [MemorySample(past.at, sum(past.by_rank), past.is_first_epoch) for past in self._looks], free
        )
        gains = [now - then for now, then in zip(look.by_rank, self._looks[-count].by_rank, strict=True)]
        growing = [rank for rank, gain in zip(self._ranks, gains, strict=True) if rate and gain > max(gains) / 4]
        self._report(MemoryGrowth("host", rate, free / (rate or 1), limit, is_cgroups), growing)
        used, size = memory.shared_memory()
        rate, _ = threatening_rate(
            [MemorySample(past.at, past.shared, past.is_first_epoch) for past in self._looks], size - used
        )
        self._report(
            MemoryGrowth("/dev/shm", rate, (size - used) / (rate or 1), size, False), self._ranks if rate else []
        )

    def _report(self, growth: MemoryGrowth, growing: list[Rank]) -> None:
        """Tell of a rank's growth when it begins, and again with a rate of 0 when it has ended."""
        for rank in self._ranks:
            if ((growth.subject, rank) in self._growing) != (rank in growing):
                self._growing ^= {(growth.subject, rank)}
                self._tell(growth if rank in growing else MemoryGrowth(growth.subject, 0, 0, growth.limit, False), rank)
