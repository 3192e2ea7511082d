"""What the core is told, besides the agent's messages in protocol/cluster.py. The journal keeps them all."""

from dataclasses import dataclass, field
from typing import Literal

from ..protocol.cluster import NodeView
from ..protocol.codec import Message
from ..protocol.facts import StoppedBy
from ..protocol.observations import Fact, GpuFault


class Tick(Message):
    """The core's deadline has come, and all that had arrived by then has been handled."""


class Signalled(Message):
    signum: int


class StopAsked(Message):
    by: StoppedBy


class SliceOver(Message):
    """Under --requeue: the ranks have saved after the warning of the time limit, or have had their time for it."""


class TemplateSettled(Message):
    """Ranks can now be started, warm or cold."""


class AttemptEvent(Message):
    """An event of one attempt. It is dropped if it comes after that attempt."""

    attempt: int


class RankStarted(AttemptEvent):
    local_rank: int


class RankNotStarted(AttemptEvent):
    local_rank: int
    error: str
    was_warm: bool = False


class RankExited(AttemptEvent):
    local_rank: int


class StartFailed(AttemptEvent):
    cause: Fact


class Observed(AttemptEvent):
    view: NodeView


@dataclass
class Save:
    """A save that a probe has announced."""

    name: str
    previous_ended_at: float = 0.0
    is_blocked: bool = False  # the save was in a collective when its rank was last seen stalled


WriteKind = Literal["checkpoint", "dump", "perhaps_a_stream"]


@dataclass
class OpenWrite:
    """A file that is being written out of the probe's sight: by pickle, by NumPy, or in a child process."""

    pid: int
    fd: int
    path: str
    kind: WriteKind


class StopStatus(AttemptEvent):
    saves: list[Save] = field(default_factory=list)
    last_save_ended_at: float = -1e9
    writes: list[OpenWrite] | None = None  # None until the files have been looked at
    sizes: dict[str, list[int]] = field(default_factory=dict)  # by name or path; they change while it is written
    steps: int = 0  # the steps of all ranks together
    is_signal_announced: bool = False
    leaving: list[int] = field(default_factory=list)  # local ranks that are busy with their own exit
    has_workers: bool = False


@dataclass
class Leftover:
    """A process that the script has left behind, and what it has done since the last look."""

    pid: int
    name: str
    moved: int = 0  # bytes that it has written or sent
    may_go_on: bool = False  # it computes, or holds a file open, or has bytes yet to be sent


class LeftoversSeen(AttemptEvent):
    leftovers: list[Leftover]


class Swept(Message):
    number: int
    helpers: int = 0
    survivors: list[str] = field(default_factory=list)


class KeeperDied(Message):
    code: int


class AgentDied(Message):
    pass


class GpusChecked(Message):
    faults: list[GpuFault] = field(default_factory=list)  # the faults since the attempt began
    held: dict[str, int] = field(default_factory=dict)  # bytes that the job has not given back, by GPU


class OutputWritten(Message):
    pass
