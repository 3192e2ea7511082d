"""What `ps`, `top`, `stacks`, `profile` and `stop` ask a job, and its answers."""

from dataclasses import dataclass, field
from typing import Literal

from .codec import Message
from .frames import Stack, Variables
from .time_split import Profile, TimeSplit
from .verdicts import Activity


@dataclass
class RankStatus:
    rank: int
    pid: int
    step: int = 0
    rate: float = 0.0
    losses: list[float | None] = field(default_factory=list)  # None for a non-finite loss
    doing: str = ""
    phase: str = ""
    quiet: float = 0.0
    wait_share: float | None = None
    gpu: str = ""
    activity: Activity = field(default_factory=Activity)  # `doing`, as data
    time: TimeSplit | None = None
    is_remote: bool = False  # if true, the pid and the GPU are another host's
    cpu_seconds: float | None = None
    memory: int | None = None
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
    variables: list[Variables] = field(default_factory=list)


@dataclass
class RankProfile:
    rank: int
    profile: Profile
    note: str = ""


Ask = Literal["status", "stacks", "stop", "profile"]


class Request(Message):
    ask: Ask
    whole_job: bool = False
    with_locals: bool = False
    seconds: float = 0.0


@dataclass
class NodeAnswer:
    ranks: list[int]
    is_remote: bool
    answer: str  # the node's answer as JSON, which only the command decodes; empty if it gave none


class Answer(Message):
    status: Status | None = None
    ranks: list[RankStacks] = field(default_factory=list)
    profiles: list[RankProfile] = field(default_factory=list)
    nodes: list[NodeAnswer] = field(default_factory=list)  # for the whole job, these take the place of `ranks`
