"""A rank's costly lines and growing memory, and the facts about them. A share is of its time in training."""

from ...protocol.frames import Frame
from ...protocol.observations import Fact, Observation
from ...protocol.time_split import USES, HotLine, Use

START_UP = 2  # backward passes, in which torch and DDP set themselves up
# What a STACK_SAMPLE can show. "native" is torch, called straight from the script's own line.
SIGNS = (*USES, "native", "left_out")


class HotLines(Observation):
    lines: list[HotLine]
    workers: int | None  # the workers of the loader that is trained on
    has_wrapper: bool  # the model is wrapped in DDP


class MemoryGrowth(Observation):
    """Memory that grows toward its limit. The supervisor makes this record, from /proc."""

    subject: str  # "host" or "/dev/shm"
    rate: float  # the node's growth in bytes a second; 0 once it has stopped
    seconds_left: float
    limit: int
    is_cgroups: bool


class SlowData(Fact):
    share: float
    frame: Frame
    workers: int | None
    is_on_all: bool = True  # every rank waits for data
    holds_peers_up: bool = False


class SlowRank(Fact):
    share: float  # the share of the others' time that the rank costs
    use: Use  # what the rank spends more time on than the others do
    own_share: float
    frame: Frame
    workers: int | None


class SlowLine(Fact):
    share: float
    frame: Frame
    is_saving: bool


class SlowAveraging(Fact):
    share: float
    frame: Frame
    passes: int  # backward passes that are averaged for one update
