"""What the ranks of `--check scaling` write down, and the facts that are found in it."""

from dataclasses import dataclass, field
from typing import Literal

from ...protocol.frames import Frame
from ...protocol.observations import Fact

UPDATES = 3  # the updates in each run. All begin from the same weights
COMPARED = (0, 1)  # the updates compared. Each has its own control, since a step may draw noise only now and then

# How the recorded samples are given to the ranks in one update.
Deal = Literal["own", "all", "all_reordered", "first", "by_length", "by_length_in_update"]
# The runs, with their ranks and their deals. "first" gives every rank the batch of rank 0.
ROLES: dict[str, tuple[int, list[Deal]]] = {
    "record": (2, ["own", "own", "own"]),
    "one": (1, ["all", "all", "first"]),
    "control": (1, ["all_reordered", "all_reordered", "first"]),
    "dealt": (2, ["by_length", "by_length_in_update", "first"]),
}


@dataclass
class GatherCall:
    frame: Frame | None
    has_gradient: bool
    is_detached: bool = False  # the gathered tensor needs no gradient, as with a metric


@dataclass
class Steps:
    """What one rank saw of its updates in one run."""

    world: int = 1
    draws: list[int] = field(default_factory=list)  # the batches drawn so far, at each update
    passes: list[int] = field(default_factory=list)
    rates: list[list[float]] = field(default_factory=list)
    base_rates: list[float] = field(default_factory=list)  # the first optimizer's rates, before any schedule
    batch: int = 0  # the batch size of the script's own loader
    epoch: int = 0  # the batches in an epoch of that loader; 0 if unknown
    sizes: list[int] = field(default_factory=list)  # the lengths of the tensors in a gradient's file
    noise: Literal["", "collate_fn", "step"] = ""  # which part of the script has drawn random numbers
    layout: int = 0  # a hash of the shapes of what is trained
    weights: list[float] = field(default_factory=list)  # a few sums of the first weights
    optimizer: str = ""
    backward: Frame | None = None
    gathers: list[GatherCall] = field(default_factory=list)
    norm_samples: int = 0  # the fewest that an unsynchronised batch norm was given; 0 if there is none
    divides_by_batch: bool = False  # the loss's last operations divide by a multiple of the batch's size
    obstacle: str = ""  # why its batches cannot be replayed

    @property
    def draws_per_update(self) -> int:
        return self.draws[1] - self.draws[0]


@dataclass
class Difference:
    """How a gradient differs from its reference, the gradient that it should equal."""

    size: float  # the difference's norm, as a share of the reference's
    factor: float  # the gradient's norm divided by the reference's
    rest: float  # what is left of `size` when a factor is taken out


@dataclass
class Factors:
    """The range of the factors, one for each tensor over all compared updates, that best fit a reference gradient."""

    lowest: float
    highest: float
    rest: float  # the difference that is left


ScalingCause = Literal["not_averaged", "factor", "sum", "mean_of_means", "gather_without_gradient", "gather", "split"]


class ScalingDiffers(Fact):
    cause: ScalingCause
    factor: float
    difference: float
    is_only_a_factor: bool
    is_dealt_otherwise: bool  # only samples dealt by length showed it, and the script's own batches did not
    ranks: int  # the number of ranks that the user trains on
    optimizer: str
    at: str
    factors: list[float] = field(default_factory=list)  # the lowest and the highest, if each tensor has its own


class DependsOnAccumulation(Fact):
    difference: float


class RateDependsOnRanks(Fact):
    with_one: float
    with_two: float


class SmallBatchNorm(Fact):
    samples: int
