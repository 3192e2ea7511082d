"""The closing report as data. Users store it, so a field may be added but never changed."""

from dataclasses import dataclass, field
from typing import Any

from ..protocol.frames import Frame, Stack
from ..protocol.observations import EndedProcess, GpuFault
from ..protocol.rehearsal import Rehearsal
from ..protocol.verdicts import Coverage, Training
from .records import FORMAT


@dataclass
class PlaceReport:
    ranks: list[int]
    doing: str
    frames: list[Frame] = field(default_factory=list)
    host_at: Frame | None = None


@dataclass
class VerdictReport:
    """A `Verdict` in words."""

    kind: str
    ranks: list[int]
    summary: str
    exit_code: int
    details: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    traceback: str = ""
    victims: list[int] = field(default_factory=list)
    hosts: list[str] = field(default_factory=list)
    where: str = ""
    places: list[PlaceReport] = field(default_factory=list)
    gpu_faults: list[GpuFault] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass
class FindingReport:
    kind: str
    level: str
    ranks: list[int]
    where: str
    summary: str
    fix: str
    facts: dict[str, Any]
    details: list[str] = field(default_factory=list)


@dataclass
class RankReport:
    rank: int
    host: str = ""
    pid: int = 0
    exit_code: int | None = None
    steps: int = 0
    stacks: list[Stack] = field(default_factory=list)
    updates: int = 0


@dataclass
class RankTimeReport:
    rank: int
    seconds: float
    shares: dict[str, float]


@dataclass
class TimeReport:
    """Where the last attempt's time went, from its second step to its last. Time spent compiling is left out."""

    seconds: float
    updates_per_second: float
    samples_per_second: float | None
    shares: dict[str, float]  # the mean over the ranks
    ranks: list[RankTimeReport] = field(default_factory=list)  # only this node's ranks


@dataclass
class AttemptReport:
    attempt: int
    seconds: float
    verdict: VerdictReport


@dataclass
class Start:
    mode: str = "cold"
    reason: str = ""
    preloaded: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        imported = f", with {', '.join(self.preloaded)} imported once" if self.preloaded else ""
        return f"{self.mode}{imported}" + (f" ({self.reason})" if self.reason else "")


@dataclass
class Report:
    format: int = field(default=FORMAT, kw_only=True)
    exit_code: int
    verdict: VerdictReport
    run_id: str = ""
    host: str = ""
    command: list[str] = field(default_factory=list)
    started: float = 0.0
    seconds: float = 0.0
    start: Start = field(default_factory=Start)
    attempts: list[AttemptReport] = field(default_factory=list)
    ranks: list[RankReport] = field(default_factory=list)  # this node's ranks, in the last attempt
    dropped_steps: int = 0
    helpers: int = 0
    survivors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    findings: list[FindingReport] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    time: TimeReport | None = None
    name: str = ""
    ended: list[EndedProcess] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)
    training: Training | None = None
    rehearsal: Rehearsal | None = None
