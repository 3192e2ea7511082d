"""Where a rank's time has gone since its second step, compiling left out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from .frames import Frame

# "averaging" includes every other wait for peers.
Use = Literal["compute", "data", "averaging", "saving", "other"]
USES: tuple[Use, ...] = get_args(Use)


@dataclass
class TimeSplit:
    seconds: list[float]  # the seconds for each of USES
    updates: int = 0
    samples: int = 0  # 0 where no loader tells

    @property
    def total(self) -> float:
        return sum(self.seconds)

    def share(self, use: Use) -> float:
        return self.seconds[USES.index(use)] / (self.total or 1)

    @property
    def shares(self) -> dict[str, float]:
        return {use: round(self.share(use), 3) for use in USES}

    def since(self, earlier: "TimeSplit") -> "TimeSplit":
        seconds = [max(now - then, 0) for now, then in zip(self.seconds, earlier.seconds, strict=True)]
        return TimeSplit(seconds, self.updates - earlier.updates, self.samples - earlier.samples)


def mean_of(splits: Sequence[TimeSplit]) -> TimeSplit | None:
    """Average the ranks' splits for the whole job. The samples are added up over all ranks."""
    if not splits:
        return None
    seconds = [sum(spent) / len(splits) for spent in zip(*(split.seconds for split in splits), strict=True)]
    updates = round(sum(split.updates for split in splits) / len(splits))
    return TimeSplit(seconds, updates, sum(split.samples for split in splits))


@dataclass
class HotLine:
    """The costliest line of one use."""

    use: Use
    frame: Frame
    share: float  # the line's share of all the time
    steps: int  # the steps in which the line was seen


@dataclass
class Profile:
    """How often the main thread was seen in each stack, the commonest first."""

    frames: list[Frame] = field(default_factory=list)
    stacks: list[list[int]] = field(default_factory=list)  # positions in `frames`, outermost first
    counts: list[int] = field(default_factory=list)

    def commonest(self, most: int) -> "Profile":
        used = list(dict.fromkeys(position for stack in self.stacks[:most] for position in stack))
        stacks = [[used.index(position) for position in stack] for stack in self.stacks[:most]]
        return Profile([self.frames[position] for position in used], stacks, self.counts[:most])
