"""The facts that verdicts and findings are made of. Their names and fields are public, as `facts` in the report.

A field called `at` is "file:line", or empty. A fact that names no rank is about the verdict's own.
"""

from dataclasses import dataclass, field
from typing import Literal

from .frames import Frame
from .nan_origin import Origin
from .observations import Awaited, Fact, GpuFault, MutedLine, NonFinite

# ---- Crashes


class Raised(Fact):
    exception: str
    at: str


class ExitedWithCode(Fact):
    code: int
    at: str
    exception: str = ""  # the exception that the script was handling
    where: str = ""  # where that exception was raised


class KilledBySignal(Fact):
    signal: str
    at: str
    after_script: bool


class RankFailed(Fact):
    """A rank has failed, and its exit code is all that is known."""


class SignalContext(Fact):
    signal: str
    oom_kills: int | None  # out-of-memory kills since the attempt began
    shm_used: int
    shm_total: int


class KnownErrors(Fact):
    names: list[str]


class BeyondCpu(Fact):
    """Under --cpu, the script has failed at something that needs a GPU."""

    at: str


class CleanUpBlocked(Fact):
    at: str


class LossWasNan(Fact):
    since_step: int


class ExitMessage(Fact):
    text: str


class UnusedParameters(Fact):
    names: list[str]


class NotFinite(Fact):
    variables: list[NonFinite]


class MutedOutput(Fact):
    lines: list[MutedLine]


class LastOutput(Fact):
    lines: list[str]


class TracebackElsewhere(Fact):
    host: str


class CaughtException(Fact):
    rank: int
    headline: str
    at: str
    step: int


class TrainedNoMore(Fact):
    """The rank trained no more after the exception that it caught, and yet it exited with code 0."""


class ModelsDiffer(Fact):
    tensor: str  # the first tensor that differs
    sides: dict[str, list[int]]  # the ranks for each shape and type; "" where it is missing
    others: int  # how many other tensors differ too
    at: str


# ---- Deadlocks


class SkippedBackward(Fact):
    rank: int
    forwards: int
    backwards: int
    reference_rank: int
    reference_forwards: int
    reference_backwards: int
    step: int
    model: int | None  # counted from 1, where there are several
    calls: list[str]  # the lines of the pass that the rank left out, innermost first


class DifferentCollective(Fact):
    is_behind: bool  # the odd rank has made fewer forward passes


@dataclass
class Called:
    ranks: list[int]
    name: str  # empty if unknown
    by: Literal["script", "forward", "backward"]
    at: str


class Diverged(Fact):
    """Where the ranks' histories of collectives first part."""

    how: Literal["extra", "left_out", "size", "undecided"]
    seq: int
    steps: int  # backward passes begun by then
    sides: list[Called]  # the guilty ranks' calls come first
    known_by: Literal["earlier_steps", "majority", "own_line", "nothing"]
    has_paired: bool  # the call paired with another rank's different one, so the fault showed only later
    is_behind: bool  # the sides have made unequally many forward passes


class LoneForward(Fact):
    """A rank has run the wrapped model without gradients more often than another rank."""

    at: str
    is_sharded: bool
    name: str = ""  # the name of the wrapper's collective
    passes: int = 0  # forward passes begun without gradients, since the start
    other_rank: int = 0
    other_passes: int = 0


class ResumedAlone(Fact):
    """The verdict's ranks began to train without the checkpoint that these had loaded."""

    ranks: list[int]
    at: str


class RanOutOfBatches(Fact):
    ranks: list[int]
    batches: int
    at: str  # the loader
    other_rank: int
    other_batches: int
    is_all: bool  # `other_batches` is that rank's whole epoch, and not only what it has drawn so far
    is_training: bool = True


class LeftOutBatches(Fact):
    rank: int
    batches: int  # the batches that the rank drew
    passes: int
    at: str  # the loader
    other_rank: int
    other_passes: int
    has_left: bool  # the rank left the loop before its end


class CalledMoreOften(Fact):
    at: str
    ranks: list[int]
    times: int | None  # calls since the last backward pass; None if the history is too short for either count
    other_ranks: list[int]
    other_times: int


class GivenTensors(Fact):
    sides: dict[str, list[int]]  # the ranks for each number and type of elements


class NotAveraged(Fact):
    """A backward pass made none or only some of the collectives that the other ranks' did."""

    step: int
    at: str
    parameters: list[str]  # the parameters that got no gradient, if that is why


class GroupLeftOut(Fact):
    at: str
    callers: list[int]
    members: list[int]  # empty for the whole job


class ThreadsShareGroup(Fact):
    is_async_save: bool
    at: str  # the other thread's call, where it is the user's


@dataclass
class Side:
    name: str
    size: int | None  # in bytes, where all members must agree on it
    ranks: list[int]


class Mismatch(Fact):
    seq: int
    members: list[int]  # empty for the whole job
    sides: list[Side]


class CollectivesDiffer(Fact):
    """The job ran to its end in spite of a `Mismatch`."""


class UnknownMismatch(Fact):
    pass


class EndedByBackend(Fact):
    ranks: list[int]


class LeftEarly(Fact):
    ranks: list[int]
    has_exited: bool  # the ranks have exited, and not only left the process group


class LeftAfterwards(LeftEarly):
    pass


class LastCall(Fact):
    rank: int
    call: Literal["exit", "destroy_process_group", "none"]
    at: str
    joined: bool | None  # None without a full probe
    steps: int
    most_steps: int


class BothReceive(Fact):
    pass


class CircularWait(Fact):
    pass


class WaitsFor(Fact):
    ranks: dict[int, list[int]]


# ---- Hangs


class NoProgress(Fact):
    seconds: float
    phase: str


class FirstCollectiveStuck(Fact):
    seconds: float | None  # None once the process group's timeout has ended it


class KeptOthersWaiting(Fact):
    pass


class PastGroupTimeout(Fact):
    pass


class EndedByTimeout(Fact):
    rank: int
    at: str


class StuckRank(Fact):
    rank: int
    pid: int
    why: Literal["stopped", "gpu", "exit", "gil"]


class AwaitedAtExit(Fact):
    awaited: list[Awaited]


class BuildLock(Fact):
    path: str


class MayBeLongWork(Fact):
    pass


@dataclass
class Handled:
    rank: int
    at: str
    headline: str


class HandlingExceptions(Fact):
    exceptions: list[Handled]


class NativeFrames(Fact):
    rank: int
    frames: list[str]  # innermost first


class LoaderWorker(Fact):
    pid: int
    frames: list[Frame]  # innermost first


# ---- NaN


class NanOrigin(Fact, Origin):
    rank: int | None = None  # the rank that the NaN was found on
    located_on: list[int] = field(default_factory=list)  # the ranks that made it, where that is known
    learning_rate: float = 0.0


class LastCheckpoint(Fact):
    path: str
    step: int  # backward passes begun by then
    update: int


class LastGoodCheckpoint(LastCheckpoint):
    """A checkpoint whose weights were seen to be finite, and are from before any divergence."""


class Counted(Fact):
    """A fact with the counts of updates and backward passes, for a rank that accumulates gradients."""

    rank: int
    updates: int
    backwards: int


class FilesKept(Fact):
    places: dict[str, str]  # for each path, the copy from before the NaN; empty if none could be made


class NonFiniteFiles(Fact):
    paths: list[str]


class FoldersSetAside(Fact):
    places: dict[str, str]  # each folder's new name


class FolderUnfinished(Fact):
    path: str  # the folder of a save that was stopped


# ---- Other findings


class Strict(Fact):
    kind: str  # the kind of the finding that has become the verdict
    flag: Literal["--strict", "--require", "--check", "--smoke"] = "--strict"


class NotHeld(Fact):
    """A check that was required could not look at the whole run."""

    kind: str
    is_partly: bool
    detail: str


class NoHangLimit(Fact):
    pass


class JobGoesOn(Fact):
    """The finding would be a verdict under stricter flags."""


class GpuFaults(Fact):
    faults: list[GpuFault]


class NeverJoined(Fact):
    pass


class CpuBranches(Fact):
    places: list[str]


class ImitatedAttention(Fact):
    at: str


class CrowdedGpu(Fact):
    local_ranks: list[int]
    size: int


# ---- Ends that do not come from the ranks

StoppedBy = Literal["signal", "stop_command", "closed_output"]


class AllFinished(Fact):
    pass


class StepsDone(Fact):
    updates: int
    reached: dict[int, list[int]] = field(default_factory=dict)  # the ranks for each count, unless all made that many


class Interrupted(Fact):
    signum: int
    by: StoppedBy = "signal"


class KeeperExited(Fact):
    code: int  # negative for a signal


class NotStarted(Fact):
    error: str


class StoreKeepsDying(Fact):
    pass


class NodeSilent(Fact):
    seconds: float


class StoreUnreachable(Fact):
    error: str | None  # None if it has only been silent
    seconds: float


class GatheringFailed(Fact):
    error: str


class NotBackForRestart(Fact):
    last_status: str


class AgentLost(Fact):
    has_exited: bool


class NodeWantsToJoin(Fact):
    pass


class NotNeeded(Fact):
    pass


class LeftBeforeVerdict(Fact):
    judge: str  # node 0's host


class NoRestartWithout(Fact):
    hosts: list[str]  # the hosts that have finished and left


class EarlierAttempt(Fact):
    kind: str
    ranks: list[int]
    cause: Fact
    launcher: str


# ---- What the core says on the way, outside any verdict


class StillGathering(Fact):
    status: str


class StayingForOthers(Fact):
    serves_store: bool


class StayingToTell(Fact):
    has_had_ctrl_c: bool


class AwaitingSave(Fact):
    name: str
    has_had_ctrl_c: bool


class AwaitingExit(Fact):
    seconds: float
    has_had_ctrl_c: bool


class AwaitingLeftovers(Fact):
    names: list[str]


class MemoryHeld(Fact):
    sizes: dict[str, int]  # by GPU
