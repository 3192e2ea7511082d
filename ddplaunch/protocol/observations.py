"""What a rank shows: the records that the probe writes and the verdicts read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from .codec import Message
from .frames import Frame, Stack
from .history import History
from .nan_origin import Origin
from .time_split import TimeSplit

_MOST_OF_A_TYPE = 12


class Fact(Message):
    """One thing that a verdict or a finding says, as data. render/facts.py gathers the words for all."""


class Observation(Fact):
    """What a watcher has seen, for the detectors. A rank keeps the latest of each type and `subject`; keep it small."""

    @property
    def key(self) -> str:
        return f"{self.tag} {vars(self).get('subject', '')}"

    def for_next_attempt(self, carried: Sequence["Observation"]) -> "Observation | None":
        """What the rank's view is to begin with after a restart. `carried` has that of the older observations."""
        return None


class SelfEvident(Observation):
    """An observation that is a finding as it stands."""


class StepLimit(Observation):
    """A limit on updates that takes the place of `--max-steps`."""

    updates: int


Seen = TypeVar("Seen", bound=Observation)


@dataclass
class NonFinite:
    name: str
    value: float
    is_element: bool = False  # the value is one element of a larger tensor


@dataclass
class MutedLine:
    place: str
    text: str


class BadData(Fact):
    """What a data loader failed on: one sample, a batch, or any of the batches of a worker that died."""

    what: Literal["sample", "batch", "worker_died"]
    indices: list[int]
    frames: list[Frame]  # in the data set's own code


SaveCause = Literal["disk_full", "quota", "size_limit", "exception", "killed", "shutdown_timeout", "ctrl_c"]


class FailedSave(Observation):
    subject: str  # the file
    cause: SaveCause
    step: int = 0
    is_whole: bool = False  # the save was atomic; otherwise the file is incomplete


@dataclass
class Caught:
    """The latest exception of one type from one line."""

    headline: str
    frames: list[Frame]  # only the user's frames
    step: int
    forwards: int  # passes begun by then
    backwards: int
    is_from_a_pass: bool = False  # the exception cut a forward or backward pass short
    count: int = 1  # the number of steps in which it came

    @property
    def is_routine(self) -> bool:
        return self.count > 5


@dataclass
class Unused:
    """Parameters for whose gradients DDP still waits."""

    names: list[str]
    step: int


@dataclass
class Ending:
    """How the script ended, or the exception that it is handling now."""

    how: Literal["raised", "exit", "returned"]
    code: int = 0
    headline: str = ""
    traceback: str = ""
    frames: list[Frame] = field(default_factory=list)
    exception: str = ""  # the type of the exception that was being handled at an exit
    raised_in: list[Frame] = field(default_factory=list)  # that exception's frames
    non_finite: list[NonFinite] = field(default_factory=list)
    muted: list[MutedLine] = field(default_factory=list)
    unused_parameters: list[str] = field(default_factory=list)
    bad_data: BadData | None = None
    causes: list[Fact] = field(default_factory=list)  # from crash_causes.py
    nan_origin: Origin | None = None  # where the NaN began, in a loss that the script has checked
    losses: list[float] = field(default_factory=list)  # the losses before the NaN
    may_be_handled: bool = False  # the script has its own `sys.excepthook`, which can still exit with 0
    at: float = 0.0  # this host's monotonic clock


# How a rank's GPU waits for an operation: before all that the script queues next, or at some point of this step.
AT_ONCE, LATER = "at once", "later"


@dataclass
class Collective:
    """A collective, or an NCCL send or receive. A transfer's `seq` counts those with that peer in that direction."""

    seq: int
    name: str  # empty if NCCL's set-up has kept it from being recorded
    size: int = 0  # input bytes
    finished: bool = False
    peer: int | None = None
    is_batched: bool = False
    order: int = 0  # its position among this rank's operations on that backend
    in_set_up: bool = False  # the host is held in NCCL, where no timeout applies
    awaited: str = ""  # AT_ONCE or LATER; empty if it may be asynchronous
    frames: list[Frame] = field(default_factory=list)  # where it was called, if the host may have gone on


@dataclass
class Group:
    name: str
    backend: str
    timeout: float  # seconds after which torch gives up what is pending now; infinite if it would not
    members: list[int] = field(default_factory=list)  # empty for the whole job
    collectives: list[Collective] = field(default_factory=list)  # the oldest unfinished and the latest
    comparable: bool = True  # equal numbers mean the same collective on every member
    entered: int = 0  # the number of its latest collective
    transfers: list[Collective] = field(default_factory=list)  # the unfinished, and the latest of each kind and peer
    failed_calls: int = 0  # calls that raised and may have taken a number; the members must have equally many

    @property
    def pending(self) -> Collective | None:
        return next((collective for collective in self.collectives if not collective.finished), None)


# "device" is a wait for the GPU; "inside" is code that may wait, and also computes.
CallKind = Literal["collective", "p2p", "joining", "leaving", "device", "inside"]


@dataclass
class Call:
    """A place in the main thread's stack where a rank can wait for others."""

    kind: CallKind
    name: str
    peer: int | None = None


class Pass(NamedTuple):
    direction: Literal["start", "forward", "backward"]
    model: int = 0  # DDP models count from 0, in the order of their first use


@dataclass
class Transition:
    """How often one kind of pass followed another."""

    before: Pass
    after: Pass
    count: int
    first_step: int
    last_step: int
    frames: list[Frame] = field(default_factory=list)  # where `after` first followed `before`


@dataclass
class NewGroup:
    """A call of `new_group`, which every rank must make."""

    number: int  # its position among this rank's calls of `new_group`
    members: list[int]
    frames: list[Frame]  # only the user's frames


@dataclass
class Awaited:
    """A thread or a child process that keeps Python from exiting."""

    kind: Literal["thread", "process"]
    function: str
    frame: Frame | None  # where a thread is, or where a process's function begins


STILL = 0.9  # seconds on one instruction, before a rank can be said to wait
# Whether the flight recorder's entries were read; or were "not_needed", since nothing suggests a wait; or were
# "put_off" though the rank may well be waiting, since reading them now could harm a healthy job.
RecorderUse = Literal["read", "not_needed", "put_off"]


@dataclass
class Evidence:
    stacks: list[Stack] = field(default_factory=list)  # the main thread's stack comes first
    world: int = 0  # the size of its default group; 0 if it has none, or goes by another rank there
    generation: int = 0  # how many default groups it has joined
    store: str = ""  # where the latest default group met: a port or a file's name
    shortest_timeout: float = math.inf  # the shortest of the timeouts that the script could catch
    has_left: bool = False  # the rank has begun to destroy its latest default group
    recorder: RecorderUse = "read"
    groups: list[Group] = field(default_factory=list)  # the groups in the recorder; none unless it was read
    counts_transfers: bool = False  # the recorder still has every send and receive, so their numbers compare
    call: Call | None = None
    in_flight: Ending | None = None
    still: float = 0.0  # seconds that the main thread has stayed on one instruction
    busy: bool = False  # the main thread is using a core
    lock_file: str = ""  # an extension build lock that it waits for
    new_groups: list[NewGroup] = field(default_factory=list)  # the latest calls of `new_group`
    awaited_at_exit: list[Awaited] = field(default_factory=list)


NanCause = Literal["loss", "gradient", "reported", "dropped"]


@dataclass
class NanEvidence:
    """What a rank has seen since its first bad step."""

    step: int
    cause: NanCause  # what was bad in that step
    losses: list[float] = field(default_factory=list)  # the losses before that step
    frames: list[Frame] = field(default_factory=list)
    is_read_late: bool = False  # the loss came from a GPU once the weights could no longer tell which was bad first
    streak: int = 0  # steps in a row without a finite update
    parameters: list[str] = field(default_factory=list)  # the parameters that were non-finite at the last look
    was_ever_non_finite: bool = False  # some weights were non-finite at any look
    updates_on_nan: int = 0  # updates made to non-finite weights, under a NaN loss
    seconds_on_nan: float = 0.0
    began_non_finite: bool = False  # no parameter was finite before the first step
    is_saved: bool = False  # non-finite weights have gone into a checkpoint
    is_loss_finite: bool = False  # the latest loss is finite
    is_every_loss_nan: bool = False  # every loss since the script began was NaN
    model_began: int = 0  # the steps in which this process trained other models before this one
    has_sound_model: bool = False  # another optimizer's weights are finite
    is_rate_rising: bool = False  # the learning rate is rising, as in a learning-rate finder
    has_started_afresh: bool = False  # the script has recovered before, or has replaced its optimizer
    may_be_followed: bool = False  # its process has ended, and the script that started it may start another
    is_reported: bool = False  # the script itself has reported a NaN loss
    is_stopped: bool = False  # the rank waits before a write, and will not go on
    is_harmless: bool = False  # the loss is NaN, but the weights are finite and changing
    is_over: bool = False  # the loss is finite again
    update: int | None = None  # the number of updates before `step`
    origin: Origin | None = None
    trend: list[float] = field(default_factory=list)  # a longer run of the losses before `step`
    learning_rate: float = 0.0
    last_non_finite: str = ""  # the parameter nearest to the loss, if those after it were spared


@dataclass
class GpuFault:
    gpu: str  # as the job's mask names it
    host: str
    uuid: str
    kind: str  # "xid", "ecc", "recovery" or "lost"
    number: int  # the Xid, the count of errors, or NVML's recovery action


# Whose fault an error is: the rank's "own", or torch tells of a "mismatch", a "timeout" or a peer that is "gone".
ErrorKind = Literal["own", "mismatch", "timeout", "gone"]


@dataclass
class ErrorReading:
    kind: ErrorKind
    names: list[str]  # the names of the known errors in the text
    needs_a_gpu: bool


@dataclass
class Reading:
    """What a rank's own node has read from its text, which node 0 does not get."""

    error: ErrorReading
    handled_error: ErrorReading
    has_met_watchdog: bool
    calls_sleep: bool


@dataclass
class EndedProcess:
    """A process that a successful script had left behind."""

    pid: int
    name: str
    was_busy: bool  # still writing or sending


@dataclass
class Tally:
    """What a rank's batches and losses add up to."""

    samples_per_update: int = 0  # the most common number
    losses: int = 0
    nan_losses: int = 0
    at: str = ""  # the line of the backward pass, unless there are several
    first_loss: float | None = None  # this and `last_loss` are means of a few losses
    last_loss: float | None = None


@dataclass
class RankSummary:
    """The small part of a view, which even a healthy node sends. Times are ages, so that hosts compare."""

    rank: int
    host: str = ""
    pid: int = 0
    quiet: float = 0.0
    longest_gap: float = 0.0
    paused: bool = False  # at a debugger's prompt, under a tracer, or by a reader of our output that has stalled
    is_held: bool = False  # under --debug, at its prompt or waiting for its turn
    forwards: int = 0
    backwards: int = 0
    last_was_forward: bool = False
    updates: int = 0
    beats: int = 0
    phase: str = ""
    phase_limit: float | None = None
    joined: bool = False
    world: int = 0  # the size of the group that it has joined
    is_hooked: bool = False  # a full probe has called in, so its steps and its joining are known
    is_unwatched: bool = False  # no probe is in it now, so it may be training however quiet it is
    has_optimizer: bool = False  # it has an optimizer for parameters, and not only for an input
    time: TimeSplit | None = None
    tally: Tally | None = None


@dataclass
class RankView(RankSummary):
    """All that is known of one rank."""

    observations: list[Observation] = field(default_factory=list)
    exit_code: int | None = None  # negative for a signal
    raised: bool = False  # an uncaught exception is ending it
    ended_at: float = 0.0  # when it ended, by its host's clock
    failure_order: int = 0  # where its node's first failure comes among those of all nodes
    ending: Ending | None = None
    tail: str = ""  # the end of its output
    signal_context: Fact | None = None  # what its host knows about its death
    stopped: bool = False  # the process is stopped by SIGSTOP
    evidence: Evidence | None = None  # cleared by progress, so never out of date
    owes_answer: bool = False  # it was asked for evidence a moment ago, and may yet turn out to be waiting
    notes: list[Fact] = field(default_factory=list)  # from a closer look at a suspect, once the verdict is final
    transitions: list[Transition] = field(default_factory=list)
    caught: list[Caught] = field(default_factory=list)
    unused: Unused | None = None
    history: History | None = None  # asked for only once the verdict is final
    nan: NanEvidence | None = None  # set while a NaN lasts
    steps_before: int = 0  # steps of earlier processes that the script has started, as for each trial of a sweep
    survived_nan: NanEvidence | None = None  # the first survived NaN that is worth a warning
    gpu_faults: list[GpuFault] = field(default_factory=list)  # the node's faults, kept on its first rank
    reading: Reading | None = None  # set if the rank's text has been withheld

    def observed(self, kind: type[Seen]) -> list[Seen]:
        return [seen for seen in self.observations if isinstance(seen, kind)]

    def keep(self, observation: Observation) -> None:
        others = [seen for seen in self.observations if seen.key != observation.key]
        same_type = [seen for seen in others if seen.tag == observation.tag]
        oldest = same_type[0] if len(same_type) >= _MOST_OF_A_TYPE else None
        self.observations = [*(seen for seen in others if seen is not oldest), observation]

    def has_finished(self, max_steps: int = 0) -> bool:
        has_enough = max_steps > 0 and self.updates >= self.step_limit(max_steps)
        return (self.ending is not None and not self.ending.code) or has_enough

    def step_limit(self, max_steps: int) -> int:
        return next((seen.updates for seen in self.observed(StepLimit)), max_steps)

    @property
    def order(self) -> tuple[int, float]:
        """Sorts ranks by when they ended."""
        return self.failure_order, self.ended_at

    @property
    def alive(self) -> bool:
        return self.exit_code is None

    @property
    def failed(self) -> bool:
        return self.raised or bool(self.exit_code)

    @property
    def frames(self) -> list[Frame]:
        return self.evidence.stacks[0].frames if self.evidence and self.evidence.stacks else []

    @property
    def call(self) -> Call | None:
        return self.evidence.call if self.evidence else None

    @property
    def groups(self) -> list[Group]:
        return self.evidence.groups if self.evidence else []
