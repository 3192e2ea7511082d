"""What the supervisor asks of the keeper, and what it hears back. Children go by names, since pids are reused."""

from .codec import Message


class SpawnChild(Message):
    name: str
    argv: list[str]
    env: dict[str, str]
    targets: list[int]  # the numbers that the message's descriptors get in the child
    cpus: list[int]
    ignored_signals: list[int]


class AdoptChild(Message):
    """A fork of the template will tell its pid over the message's descriptor."""

    name: str


class DisownChildren(Message):
    names: list[str]


class SignalChildren(Message):
    names: list[str]
    signals: list[int]
    groups: bool
    pids: list[int]  # signalled only if they are the keeper's descendants


class SweepChildren(Message):
    spare: list[str]
    await_groups: list[str]
    patience: float
    grace: float


class ChildStarted(Message):
    name: str
    pid: int


class ChildNotStarted(Message):
    name: str
    why: str


class ChildExited(Message):
    name: str
    code: int
    at: float


class ChildrenSwept(Message):
    helpers: int
    survivors: list[str]
