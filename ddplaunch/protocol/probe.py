"""What a probe and the supervisor tell each other."""

from typing import Literal

from .codec import Message
from .frames import Frame, Stack, Variables
from .history import History
from .nan_origin import Origin
from .observations import Caught, Ending, Evidence, NanEvidence, Observation, Transition, Unused
from .time_split import HotLine, Profile

# For "full_evidence" the flight recorder is read whatever that costs, so only a job in trouble is asked for it.
Topic = Literal["evidence", "full_evidence", "stacks", "locals", "history", "profile"]


class Question(Message):
    topic: Topic
    seconds: float = 0.0  # of a profile


class DebuggerTurn(Message):
    """This and `Question` are the only messages to a probe."""

    may_prompt: bool  # or else it is to go on without


class DebuggerWanted(Message):
    traceback: str  # empty at a breakpoint
    group_timeout: float


Leaving = Literal["running", "stepping", "passing", "ended"]


class DebuggerLeft(Message):
    how: Leaving
    to: int | None = None  # the rank that it passes to; -1 for the next


class Hello(Message):
    """With the descriptors of its page of counters and of faulthandler's file."""

    pid: int
    attempt: int
    rank: int
    worker: int | None  # the rank that it goes by, if the script has started it


class ImportingTorch(Message):
    pass


class Joining(Message):
    world: int


class Saving(Message):
    path: str


class Handling(Message):
    """The exception that the script handles as it calls a collective."""

    in_flight: Ending | None
    backwards: int


class TransitionsSeen(Message):
    transitions: list[Transition]


class CaughtSeen(Message):
    caught: list[Caught]


class UnusedSeen(Message):
    unused: Unused | None


class NanSeen(Message):
    evidence: NanEvidence


class ScriptEnded(Message):
    ending: Ending


class EvidenceAnswer(Message):
    evidence: Evidence
    transitions: list[Transition]
    progress: float  # the sum of its counters then
    topic: Topic = "evidence"


class HistoryAnswer(Message):
    history: History


class StacksAnswer(Message):
    stacks: list[Stack]


class LocalsAnswer(StacksAnswer):
    variables: list[Variables]


class ProfileAnswer(Message):
    profile: Profile


# Observations. The supervisor puts them into the rank's view without looking at them.


class Unprovable(Observation):
    """Some of the job's collectives cannot be read or compared, so a deadlock in them cannot be proven."""

    subject: Literal[
        "backend", "recorder_off", "captured", "simulated", "stale_events", "blocking", "two_backends", "refused"
    ]
    backend: str


class SetTooLate(Observation):
    subject: str  # the variable


class ProbeDegraded(Observation):
    subject: str  # the part
    what: str


class NanMetric(Observation):
    subject: str  # its name
    step: int


class NanTraced(Observation):
    """The latest birth that has reached the loss or a gradient."""

    origin: Origin
    may_be_overflow: bool  # which a GradScaler drops


class NanStatistics(Observation):
    step: int


class HotLines(Observation):
    lines: list[HotLine]
    workers: int | None  # of the loader that is trained on
    has_wrapper: bool  # DDP


class MemoryGrowth(Observation):
    """Made by the supervisor, from /proc."""

    subject: str  # "host" or "/dev/shm"
    rate: float  # of its node, in bytes a second; 0 once it has stopped
    seconds_left: float
    limit: int
    is_cgroups: bool


class ReadCheckpoint(Observation):
    """Of an earlier attempt."""


class ReplacesCheckpoint(Observation):
    path: str
    frame: Frame | None


class CapturedUpdate(Observation):
    pass


class ReplayedStep(Observation):
    """A backward pass runs inside a CUDA graph."""

    reads_loss: bool


class LeftTraining(Observation):
    """By an exception that the script caught, before it ended with code 0."""

    headline: str  # empty if only the `except` is known
    frame: Frame
    step: int


class NestedJob(Observation):
    world: int
    script: str
