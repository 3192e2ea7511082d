"""What a probe and the supervisor tell each other."""

from typing import Literal

from .codec import Message
from .frames import Frame, Stack, Variables
from .history import History
from .nan_origin import Origin
from .observations import Caught, Ending, Evidence, Fact, NanEvidence, Observation, SelfEvident, Unused
from .time_split import Profile

# For "full_evidence" the flight recorder is read whatever that costs, so only a job in trouble is asked for it.
Topic = Literal["evidence", "full_evidence", "stacks", "locals", "history", "profile"]


class Question(Message):
    topic: Topic
    seconds: float = 0.0  # how long a profile lasts


class SignalIfHandled(Message):
    """Asks a probe to deliver a signal if it is handled, where the kernel does not tell the supervisor which are."""

    signum: int


class DebuggerTurn(Message):
    """Tells a probe that its turn at the debugger has come."""

    may_prompt: bool  # if false, the rank goes on without a prompt


class DebuggerWanted(Message):
    traceback: str  # empty at a breakpoint
    group_timeout: float


Leaving = Literal["running", "stepping", "passing", "ended"]


class DebuggerLeft(Message):
    how: Leaving
    to: int | None = None  # the rank that it passes to; -1 for the next


class Hello(Message):
    """A probe's first message. It carries the descriptors of its page of counters and of faulthandler's file."""

    pid: int
    attempt: int
    rank: int
    worker: int | None  # the rank that it goes by, if the script has started it


class ProbeFailed(Message):
    """Sent in place of `Hello` when the probe could not start."""

    attempt: int
    rank: int
    error: str


class ImportingTorch(Message):
    pass


class Joining(Message):
    world: int


class Saving(Message):
    path: str
    is_atomic: bool = False  # the file stays whole until the save is done


class Handling(Message):
    """The exception that the script handles as it calls a collective."""

    in_flight: Ending | None
    backwards: int


class SiteSeen(Message):
    """The frames that events in the ring refer to by this number."""

    number: int
    frames: list[Frame]


class CaughtSeen(Message):
    caught: list[Caught]


class UnusedSeen(Message):
    unused: Unused | None


class NanSeen(Message):
    evidence: NanEvidence


class ScriptEnded(Message):
    ending: Ending


class ProbeAnswer(Message):
    topic: Topic  # the question's topic


class EvidenceAnswer(ProbeAnswer):
    evidence: Evidence
    progress: float  # the sum of the rank's counters when the evidence was taken


class HistoryAnswer(ProbeAnswer):
    history: History


class StacksAnswer(ProbeAnswer):
    stacks: list[Stack]
    variables: list[Variables]  # only if "locals" was asked for


class ProfileAnswer(ProbeAnswer):
    profile: Profile


# Observations. The supervisor puts them into the rank's view without looking at them.


class Unprovable(SelfEvident):
    """Some of the job's collectives cannot be read or compared, so a deadlock in them cannot be proven."""

    subject: Literal[
        "backend", "recorder_off", "captured", "simulated", "stale_events", "blocking", "two_backends", "refused"
    ]
    backend: str


class ProbeDegraded(SelfEvident):
    subject: str  # the part of the probe that is degraded
    what: str


class Unwatched(SelfEvident):
    """The rank has no probe in it. That has "failed", or was "not_loaded" beside torch, or "no_python" was seen.

    Or the rank is a "launcher", whose own ranks have none.
    """

    subject: Literal["failed", "not_loaded", "no_python", "launcher"]
    error: str = ""
    command: str = ""  # the command, if the rank is a launcher


class NeedsProbe(Fact):
    """A verdict's fact: the job was ended because its flags need the probe, and a rank has none."""


class NanTraced(Observation):
    """The origin of the latest traced NaN that has reached the loss or a gradient."""

    origin: Origin
    may_be_overflow: bool  # it may be an overflow, which a GradScaler drops


class CapturedUpdate(SelfEvident):
    pass


class ReplayedStep(SelfEvident):
    """A backward pass runs inside a CUDA graph."""

    reads_loss: bool


class LeftTraining(Observation):
    """The script left training by an exception that it caught, and then ended with code 0."""

    headline: str
    frame: Frame
    step: int


class NestedJob(SelfEvident):
    world: int
    script: str


class CpuBranch(Observation):
    """Under --cpu, the script has asked where a tensor is, or called what is only imitated."""

    subject: str  # the line
    is_flex_attention: bool = False
