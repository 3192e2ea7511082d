"""A verdict, and the settings that reaching one depends on."""

from dataclasses import dataclass, field

from .observations import Frame, GpuFault

EXIT_CODES = {"ok": 0, "nan": 65, "node_lost": 69, "desync": 70, "hang": 124}
# A rank that shows no progress for this long is asked where it is.
STALL = 1.5


@dataclass(frozen=True)
class Policy:
    hang_timeout: float | None = None  # None is "auto"; infinity is "off"
    stop_on_nan: bool = True
    nan_patience: int = 100
    sees_progress: bool = True  # without a probe, a quiet rank may well be training


@dataclass
class Place:
    """Ranks that are doing the same thing at the same line."""

    ranks: list[int]
    doing: str
    frames: list[Frame] = field(default_factory=list)  # innermost first
    host_at: Frame | None = None  # where the host has run on to, while the GPU waits at `frames`


@dataclass
class Verdict:
    kind: str
    ranks: list[int]  # the guilty ones
    summary: str
    exit_code: int
    details: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    traceback: str = ""
    victims: list[int] = field(default_factory=list)  # failed, but only as a consequence
    hosts: list[str] = field(default_factory=list)  # of the guilty ranks, in a job of several nodes
    where: str = ""  # "file:line" in the first guilty rank's own code
    places: list[Place] = field(default_factory=list)
    gpu_faults: list[GpuFault] = field(default_factory=list)

    @classmethod
    def of(cls, kind: str, ranks: list[int], summary: str) -> "Verdict":
        return cls(kind, sorted(ranks), summary, EXIT_CODES[kind])


@dataclass
class Notice:
    """A warning, given once for each key."""

    key: str
    text: str
    places: list[Place] = field(default_factory=list)
