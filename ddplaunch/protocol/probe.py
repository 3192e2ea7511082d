"""What a probe and the supervisor tell each other."""

from typing import Literal

from .codec import Message
from .frames import Frame, Stack
from .history import History
from .nan_origin import Origin
from .observations import Caught, Ending, Evidence, NanEvidence, Observation, Transition, Unused

Topic = Literal["evidence", "stacks", "history"]


class Question(Message):
    """The only message to a probe."""

    topic: Topic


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


class HistoryAnswer(Message):
    history: History


class StacksAnswer(Message):
    stacks: list[Stack]


# Observations. The supervisor puts them into the rank's view without looking at them.


class UntestedTorch(Observation):
    version: str
    tested: str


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


class CapturedUpdate(Observation):
    pass


class LeftTraining(Observation):
    """By an exception that the script caught, before it ended with code 0."""

    headline: str  # empty if only the `except` is known
    frame: Frame
    step: int


class NestedJob(Observation):
    world: int
    script: str
