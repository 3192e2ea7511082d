"""What the ranks of `--check resume` write down. Fingerprints only: never a tensor, and never a sample."""

from dataclasses import dataclass, field
from typing import Literal

from ...protocol.frames import Frame

MOST_UPDATES, MOST_UPDATES_IN_WHOLE_EPOCHS = 60, 2000  # how long a run may go without a save
_ALWAYS_FOLLOWED, _IN_THE_NEXT_EPOCH = 40, 4  # updates followed after a save, and into the next epoch
_SECONDS = 20  # the time that a run may take to reach a more distant epoch


@dataclass
class Fingerprint:
    """A few weighted sums of some tensors' elements: as they are, and as float16 and bfloat16 would keep them."""

    sums: list[float]
    rounded: list[list[float]]
    norm: float


@dataclass
class Part:
    kind: Literal["weights", "buffers", "other"]
    name: str
    layout: int  # a hash of the tensors' shapes
    fingerprint: Fingerprint
    is_a_module: bool = True  # False for a list or a dictionary of tensors
    norms: list[float] = field(default_factory=list)  # for each model with this part, the norm of all its parameters


@dataclass
class OptimizerState:
    name: str
    layout: int
    steps: int | None
    state: dict[str, Fingerprint]  # by the name of each kind of tensor


@dataclass
class StepState:
    """What a step starts from."""

    passes: int  # backward passes of its run so far
    updates: int
    parts: list[Part]
    optimizers: list[OptimizerState]
    scalers: list[list[float]]  # the scale, and the good steps since it changed
    generator: int  # a hash of the state of torch's global generator
    plateaus: list[int]  # the steps of each ReduceLROnPlateau
    forecast: dict[int, list[float]] = field(default_factory=dict)  # scheduler steps ahead -> learning rates


@dataclass
class Draw:
    """A batch that the script drew."""

    passes: int
    epoch: int
    digest: int  # a hash of the batch's indices, or else of its tensors
    has_epochs: bool  # the batch's loader has indices
    is_random: bool  # the batch was chosen by a global random generator


@dataclass
class TracedSave:
    passes: int
    updates: int
    paths: list[str]
    followed: int = 0  # the updates that both runs make after the save


@dataclass
class Trace:
    states: list[StepState] = field(default_factory=list)
    rates: dict[int, list[float]] = field(default_factory=dict)  # backward passes so far -> that update's rates
    draws: list[Draw] = field(default_factory=list)
    inputs: list[Draw] = field(default_factory=list)  # the model's inputs, for a script without a loader
    saves: list[TracedSave] = field(default_factory=list)
    loads: list[Frame] = field(default_factory=list)  # the lines that loaded a file before the first step
    draws_noise: bool = False  # a step moves the global generator
    has_scheduler: bool = False  # the script uses one of torch's schedulers


def updates_to_follow(updates: int, to_next_epoch: int | None, seconds_each: float) -> int:
    """Return how many updates to follow a save for: up to the next save and into the next epoch, if those are near."""
    to_next_save = min(max(8, updates + 2), _ALWAYS_FOLLOWED)
    if to_next_epoch is None:
        return to_next_save
    across = to_next_epoch + _IN_THE_NEXT_EPOCH
    is_near = across <= _ALWAYS_FOLLOWED or (
        across <= MOST_UPDATES_IN_WHOLE_EPOCHS and across * seconds_each <= _SECONDS
    )
    return max(to_next_save, across) if is_near else to_next_save
