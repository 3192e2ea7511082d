"""What a running job tells `ps`, `top` and `stacks`."""

from dataclasses import dataclass, field

from .observations import Stack


@dataclass
class RankStatus:
    rank: int
    pid: int
    step: int = 0
    rate: float = 0.0
    losses: list[float | None] = field(default_factory=list)  # None where not finite
    doing: str = ""
    phase: str = ""
    quiet: float = 0.0
    wait_share: float | None = None
    gpu: str = ""


@dataclass
class Status:
    state: str
    attempt: int = 0
    ranks: list[RankStatus] = field(default_factory=list)


@dataclass
class RankStacks:
    rank: int
    stacks: list[Stack] = field(default_factory=list)
    note: str = ""  # why the rank did not answer itself
