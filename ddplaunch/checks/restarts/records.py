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

    update: int  # of its attempt
    layout: int = 0  # a hash of the shapes of this rank's weights
    weights: list[float] = field(default_factory=list)  # a sum and a norm for each of a few buckets
    steps: int | None = (
        None  # that the first optimizer has counted; 0 if it has no state yet, None if it keeps no count
    )
    rates: list[float] = field(default_factory=list)  # in the update; empty until that is made
    batch: int = 0  # a hash of its indices, or else of its tensors; 0 if unknown
    is_in_first_epoch: bool = False  # of a loader with indices
    path: str = ""
    frame: Frame | None = None  # of the save, or of the last load before the first update


class Points(Observation):
    subject: Literal["current", "earlier"]  # attempts
    first: Point  # of the first attempt that they cover
    saves: list[Point]  # the latest few
    has_more_saves: bool = False

    def for_next_attempt(self, carried: Sequence[Observation]) -> Observation:
        earlier = next((each for each in carried if isinstance(each, Points)), Points("earlier", self.first, []))
        saves = [*earlier.saves, *self.saves]
        has_more = earlier.has_more_saves or self.has_more_saves or len(saves) > KEPT_SAVES
        return Points("earlier", earlier.first, saves[-KEPT_SAVES:], has_more)


class BeganAgain(Fact):
    path: str  # of the last save
    update: int
    is_certain: bool  # its weights are those that the first attempt began with


Lost = Literal["steps", "rate", "data"]


class RestartDiffers(Fact):
    what: Lost
    before: float  # at the save
    after: float
    at: str  # of the load
