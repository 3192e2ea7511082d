"""Where an attempt's training began and was saved, and the facts that are found between attempts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from ...protocol.frames import Frame
from ...protocol.observations import Fact, Observation

KEPT_SAVES = 8


@dataclass
class Point:
    """What an update starts from. Sums and hashes only."""

    update: int  # the updates made so far in its attempt
    layout: int = 0  # a hash of the shapes of this rank's weights
    weights: list[float] = field(default_factory=list)  # a sum and a norm for each of a few buckets
    steps: int | None = None  # the first optimizer's step count; 0 if it has no state yet, None if it keeps no count
    rates: list[float] = field(default_factory=list)  # the update's learning rates; empty until it is made
    batch: int = 0  # a hash of the next batch's indices, or else of its tensors; 0 if unknown
    is_in_first_epoch: bool = False  # that batch is from the first epoch of a loader with indices
    path: str = ""
    frame: Frame | None = None  # the line of the save, or of the last load before the first update


class Points(Observation):
    subject: Literal["current", "earlier"]  # which attempts the points are from
    first: Point  # where the first of those attempts began
    saves: list[Point]  # the latest few
    has_more_saves: bool = False

    def for_next_attempt(self, carried: Sequence[Observation]) -> Observation:
        earlier = next((seen for seen in carried if isinstance(seen, Points)), Points("earlier", self.first, []))
        saves = [*earlier.saves, *self.saves]
        has_more = earlier.has_more_saves or self.has_more_saves or len(saves) > KEPT_SAVES
        return Points("earlier", earlier.first, saves[-KEPT_SAVES:], has_more)


class BeganAgain(Fact):
    path: str  # the last save's path
    update: int
    is_certain: bool  # its weights are those that the first attempt began with


Lost = Literal["steps", "rate", "data"]


class RestartDiffers(Fact):
    what: Lost
    before: float  # the value at the save
    after: float
    at: str  # the line of the load
