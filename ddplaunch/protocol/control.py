"""What `ps`, `top`, `stacks` and `stop` ask a running job. That may be of an earlier version, so keys stay."""

from dataclasses import dataclass, field
from typing import Literal

from .codec import Message
from .frames import Stack
from .verdicts import Activity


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
    activity: Activity = field(default_factory=Activity)  # `doing`, as data
    updates: int = 0  # `step` counts backward passes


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


Ask = Literal["status", "stacks", "stop"]


class Request(Message):
    ask: Ask


class Answer(Message):
    status: Status | None = None
    ranks: list[RankStacks] = field(default_factory=list)
