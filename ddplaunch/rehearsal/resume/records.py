"""The facts that `--check resume` finds."""

from typing import Literal

from ...protocol.observations import Fact


class NotResumed(Fact):
    has_loaded: bool  # the resumed run loaded something that the first run did not
    has_arguments: bool  # --restart-args was given
    paths: list[str]  # the files that the first run saved


class WeightsLost(Fact):
    what: Literal["weights", "buffers", "other"]
    name: str  # the name of the model, or of the variable
    norm: float  # the norm of a sample of the elements, at the save
    norm_now: float


class SnapshotLost(Fact):
    name: str


class PlateauLost(Fact):
    steps: int
    steps_now: int


class OptimizerLost(Fact):
    name: str
    steps: int | None
    steps_now: int | None
    is_empty: bool


class RateLost(Fact):
    rate: float
    rate_now: float
    after: int  # updates since the save; or, for a forecast, steps of the scheduler
    is_forecast: bool = False
    has_scheduler: bool = True  # the script uses one of torch's schedulers


class ScalerLost(Fact):
    scale: float
    scale_now: float
    good_steps: int
    good_steps_now: int


class DataLost(Fact):
    how: Literal[
        "from_the_start",
        "earlier_epoch",
        "later_epoch",
        "part_of_an_epoch",
        "shuffled_afresh",
        "other_order",
        "next_epoch",
    ]


class GeneratorsAfresh(Fact):
    pass


class WeightsRounded(Fact):
    pass


class BestReplaced(Fact):
    path: str
