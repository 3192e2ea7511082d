"""Verdicts and findings as data, and the settings that reaching one depends on."""

from dataclasses import dataclass, field
from typing import Literal

from .frames import Frame
from .observations import Fact, GpuFault
from .time_split import TimeSplit

Kind = Literal["ok", "crash", "nan", "hang", "desync", "node_lost", "interrupted", "finding"]
EXIT_CODES: dict[Kind, int] = {
    "ok": 0,
    "crash": 1,
    "nan": 65,
    "finding": 66,
    "node_lost": 69,
    "desync": 70,
    "hang": 124,
}
# A rank that shows no progress for this long is asked where it is.
STALL = 1.5


@dataclass(frozen=True)
class Policy:
    hang_timeout: float | None = None  # None is "auto"; infinity is "off"
    stop_on_nan: bool = True
    nan_patience: int = 100
    sees_progress: bool = True  # without a probe, a quiet rank may well be training
    max_steps: int = 0
    stops_at: list[str] = field(default_factory=list)  # kinds of finding
    is_on_cpu: bool = False
    requires: list[str] = field(default_factory=list)  # kinds of finding that must be ruled out
    smoke: bool = False
    has_checks: bool = False  # of --check

    @property
    def needs_probe(self) -> bool:
        """Whether a flag would pass a job that nobody has looked at, if a rank were unwatched."""
        return bool(self.stops_at or self.requires or self.max_steps)


State = Literal["failed", "exited", "paused", "stopped", "waiting", "running", "unanswering", "busy", "idle", "unknown"]


@dataclass(frozen=True)
class Activity:
    state: State = "unknown"
    operation: str = ""  # the operation that the rank waits in; empty for its GPU, or NCCL's set-up
    seq: int | None = None
    peer: int | None = None


@dataclass
class Place:
    """Ranks that are doing the same thing at the same line."""

    ranks: list[int]
    activity: Activity
    frames: list[Frame] = field(default_factory=list)  # innermost first
    host_at: Frame | None = None  # where the host has run on to, while the GPU waits at `frames`


@dataclass
class Finding:
    """Something wrong with a job that goes on. It is said once for each kind and subject."""

    kind: str
    ranks: list[int]
    facts: list[Fact]  # the first makes the summary
    subject: str = ""
    where: str = ""
    places: list[Place] = field(default_factory=list)
    level: Literal["warning", "note"] = "warning"


CoverageState = Literal["found", "held", "partly", "not_checked"]


@dataclass
class Coverage:
    kind: str  # the kind of finding
    state: CoverageState
    detail: str
    is_shown: bool = True  # the last screen leaves out what was not checked if nothing can be done about it


@dataclass
class Training:
    """A record of the last attempt's updates, global batch size and losses."""

    updates: int
    global_batch: int | None  # the samples of all ranks in a usual update
    first_loss: float | None  # this and `last_loss` are means over the ranks and some steps
    last_loss: float | None
    nan_losses: int = 0  # NaN losses on the rank that had the most; the means leave them out


@dataclass
class Verdict:
    kind: Kind
    ranks: list[int]  # the guilty ones
    facts: list[Fact]  # the first is the cause, and makes the headline
    exit_code: int
    traceback: str = ""
    victims: list[int] = field(default_factory=list)  # ranks that failed only as a consequence
    hosts: list[str] = field(default_factory=list)  # the guilty ranks' hosts, in a job of several nodes
    where: str = ""  # "file:line" in the first guilty rank's own code
    places: list[Place] = field(default_factory=list)
    gpu_faults: list[GpuFault] = field(default_factory=list)
    launcher: str = ""  # the host whose launcher withdrew from the job
    mistakes: list[Finding] = field(default_factory=list)  # mistakes and notes, as they stood at the end
    coverage: list[Coverage] = field(default_factory=list)
    training: Training | None = None
    time: TimeSplit | None = None  # where the whole job's time went

    @classmethod
    def of(cls, kind: Kind, ranks: list[int], *facts: Fact, where: str = "") -> "Verdict":
        return cls(kind, sorted(ranks), list(facts), EXIT_CODES[kind], where=where)
