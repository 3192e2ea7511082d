"""What `top` shows: a job's own status, with its processes' use of CPU, memory and GPU."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ..checks.time.judge import straggler
from ..gpu import nvml
from ..protocol.control import RankStatus, Status
from .records import RunRecord

_FIRST_SAMPLE = 0.3


@dataclass
class RankSample(RankStatus):
    cpu_percent: float | None = None
    gpu_percent: int | None = None
    gpu_memory: int | None = None


@dataclass
class Sample:
    run_id: str
    state: str
    age: float
    attempt: int = 0
    ranks: list[RankSample] = field(default_factory=list)
    straggler: int | None = None
    straggler_cost: float | None = None  # the share of the other ranks' time that they wait for the straggler
    name: str = ""
    command: list[str] = field(default_factory=list)


class Sampler:
    """Samples a running job for `top`. Begin with `first_sample`, since CPU use needs an earlier reading."""

    def __init__(self, record: RunRecord, ask: Callable[[], Status | None]) -> None:
        self.record, self._ask = record, ask
        self._cpu_seconds: dict[int, tuple[float, float]] = {}  # rank -> (time of the last sample, CPU seconds then)

    def first_sample(self) -> Sample:
        self.sample()  # CPU use is a difference between two looks
        time.sleep(_FIRST_SAMPLE)
        return self.sample()

    def sample(self) -> Sample:
        status, info = self._ask() or Status("no answer"), self.record.info
        rows = sorted(map(self._row, status.ranks), key=lambda row: row.rank)
        sample = Sample(info.run_id, status.state, time.time() - info.started, status.attempt, rows)
        shares = {rank.rank: rank.wait_share for rank in status.ranks if rank.wait_share is not None}
        sample.straggler, sample.straggler_cost = straggler(shares) or (None, None)
        sample.name, sample.command = info.name, info.command
        return sample

    def _row(self, rank: RankStatus) -> RankSample:
        row = RankSample(**vars(rank))
        if rank.cpu_seconds is not None:
            now = time.monotonic()
            if earlier := self._cpu_seconds.get(rank.rank):
                then, seconds_then = earlier
                row.cpu_percent = max(rank.cpu_seconds - seconds_then, 0) / (now - then) * 100
            self._cpu_seconds[rank.rank] = now, rank.cpu_seconds
        if rank.gpu and not rank.is_remote:
            usage = nvml.usage(rank.gpu)
            row.gpu_percent, row.gpu_memory = usage.busy_percent, usage.used
        return row
