"""The facts of verdicts and findings about NaN. What a rank has seen is `NanEvidence`, in its view."""

from typing import Literal

from ..protocol.observations import Fact, Observation, SelfEvident

# What a save holds of the trained weights:
#   good       all of them, and they were finite
#   part       some of them, or this rank's shard, and they were finite
#   unchecked  they could not be looked at
#   non_finite  non-finite weights
Content = Literal["good", "part", "unchecked", "non_finite"]
# What was about to be done to a file. "opened" is a save to a file that the script has opened, and so emptied.
Act = Literal["save", "opened", "overwrite", "rename", "remove"]


class StoppedBeforeWrite(Observation):
    act: Act
    path: str  # empty for a save to memory
    at: str
    is_distributed: bool = False  # its peers wait for this rank in that save, which they cannot finish


class NanMetric(SelfEvident):
    subject: str  # the metric's name
    step: int


class NanStatistics(SelfEvident):
    step: int


# "late_gradient" is an inference: on a GPU every rank's loss turned NaN together.
FirstSign = Literal["loss", "reported", "infinite_loss", "gradient", "late_gradient", "dropped"]


class FirstNan(Fact):
    origin: FirstSign
    step: int
    at: str
    losses: list[float]  # the losses before the NaN
    update: int | None = None  # the number of updates before the NaN
    is_placed: bool = False  # it came from the verdict's ranks, though it showed only in the averaged gradient


class NanWeights(Fact):
    parameters: list[str]


class BeganRuined(Fact):  # stored reports have this name for weights that began non-finite
    pass


class NanStreak(Fact):
    steps: int


class MayGoOnAfterNan(Fact):
    needs_patience: bool


class MayBeATrial(Fact):
    pass


class OneOfSeveralModels(Fact):
    """One of several models is lost to NaN, and the job is not stopped for that."""

    step: int
    at: str


class HarmlessNan(Fact):
    at: str


class RecoveredFromNan(Fact):
    step: int
    at: str
    is_still_there: bool = False  # NaN remains in weights that the loss does without


class EndedWithNan(Fact):
    step: int
    at: str
    parameters: list[str]


class NanLosses(Fact):
    """Some losses were NaN, and the job went on with finite ones."""

    count: int
    of: int
    at: str
