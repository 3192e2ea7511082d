"""What the core has the runtime do, besides the messages to the agent. None of them waits."""

from dataclasses import dataclass, field
from typing import Literal

from ..protocol.cluster import Decision, EvidenceRequest, Placement
from ..protocol.codec import Message
from ..protocol.observations import EndedProcess, Fact, SaveCause
from ..protocol.verdicts import Finding, Verdict


class Gather(Message):
    """Answered by a `Placement`, or by why there will be none."""

    attempt: int
    restarts: int
    is_leaving: bool = False


class TellAgent(Message):
    message: Message


class PrepareTemplate(Message):
    """Answered by `TemplateSettled`."""


class CheckGpus(Message):
    """Answered by `GpusChecked`, unless the driver hangs."""

    begins_attempt: bool = False


class StartRanks(Message):
    placement: Placement


class RanksCommand(Message):
    """A command that is valid only between `StartRanks` and `EndAttempt`."""


class StartCold(RanksCommand):
    local_rank: int


class PollRanks(RanksCommand):
    """Answered by `Observed`, which also comes by itself when a rank has news."""


class CollectEvidence(RanksCommand):
    request: EvidenceRequest


class Freeze(RanksCommand):
    """The verdict is final. Start nothing more; what happens to the ranks from now on is our own doing."""


class LookAtSaves(RanksCommand):
    """Answered by `StopStatus`, if that has changed."""


class LookAtLeftovers(RanksCommand):
    """Answered by `LeftoversSeen`, unless the last look is still under way."""


class AnnounceSignal(RanksCommand):
    """While a signal is coming, a rank that would begin a save waits for it before it opens the file."""

    is_coming: bool


class SignalRanks(RanksCommand):
    local_ranks: list[int]
    signum: int


class PassOn(RanksCommand):
    signum: int


class WarnOfCutSaves(RanksCommand):
    dumps_are_saves: bool
    cause: SaveCause


class EndAttempt(Message):
    verdict: Verdict


class Sweep(Message):
    """Answered by `Swept` with its number. "hurry" renews an attempt's sweep; "all" ends the keeper too."""

    number: int
    scope: Literal["attempt", "hurry", "all"]
    patience: float = 0.0  # seconds to wait for the ranks' process groups to empty


class KillKeeper(Message):
    """SIGKILL a keeper that does not answer; the supervisor then kills what is left."""


class Suspend(Message):
    pass


class OutliveReader(Message):
    """Ctrl-C also ends the `tee` in `2>&1 | tee`."""


class Say(Message):
    fact: Fact


class Warn(Message):
    fact: Fact


class ShowFinding(Message):
    finding: Finding


class ShowFault(Message):
    """Show a fault of our own, which must not end the user's job."""

    error: Exception


class AnnounceRestart(Message):
    decision: Decision
    restarts: int
    delay: float


@dataclass
class PastAttempt:
    number: int
    seconds: float
    verdict: Verdict


class WriteReport(Message):
    verdict: Verdict
    attempts: list[PastAttempt]
    helpers: int
    survivors: list[str]
    ended: list[EndedProcess] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return self.verdict.exit_code or int(bool(self.survivors))


class AwaitOutput(Message):
    """Answered by `OutputWritten`."""
