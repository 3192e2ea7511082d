"""What ranks sample of their data, and the facts that are found in it. Hashes only: never the user's data."""

from dataclasses import dataclass, field
from typing import Literal

from ...protocol.frames import Frame
from ...protocol.observations import Fact, Observation
from ...protocol.places import place_of

STEPS, FEWEST_STEPS = 12, 4  # the steps that are hashed, and the fewest that allow a conclusion

Hashes = dict[int, list[int]]  # for each step, a hash of each tensor


class FirstBatches(Observation):
    members: list[int]  # the ranks of its data-parallel group; empty for the whole job
    inputs: dict[int, Hashes]  # each model's input hashes; models count in the order of their first call
    batches: Hashes  # the hashes of the loader's batches, labels too
    losses: dict[int, int]
    frame: Frame | None  # the line of the loader, or else of the forward pass
    is_split_inside: bool  # the forward pass has collectives, as with sequence parallelism
    has_dropout: bool  # with dropout, equal batches can give different losses
    calls: dict[int, Frame] = field(default_factory=dict)  # the line that calls each model
    is_random: bool = False  # a global generator moves between one step and the next input


@dataclass
class Sharding:
    """How a DistributedSampler divides the data set."""

    replicas: int
    shard: int
    length: int  # the whole data set's length, with the sampler's padding
    subset: int  # a hash of the indices that it is cut down to; 0 for none
    split: Frame | None


@dataclass
class EpochStart:
    """Hashes of an epoch's beginning."""

    indices: int  # 0 where they are unknown
    batch: int
    seeds: int  # a hash of its DistributedSampler's seeds, with the epoch, in all epochs so far


class TrainedLoader(Observation):
    """The loaders that are made by the same calls, over all epochs that were trained on."""

    subject: str  # the calls that made the loaders
    frame: Frame | None
    members: list[int]
    sharding: Sharding | None = None
    is_meant_to_shuffle: bool = False
    has_set_epoch: bool = False
    epochs: int = 0
    reshuffled: int = 0  # epochs that began otherwise than the one before
    repeats: int = 0  # the most epochs in a row that repeated the one before
    starts: dict[int, EpochStart] = field(default_factory=dict)  # how the first and the latest few epochs began
    whole_epoch: int = 0  # the data set's length, if this rank has run through all of it in one epoch
    until: int = 0  # the job's updates, if training seemed to be over when this was sent
    other_loaders: int = 0  # loaders that were trained on and not watched

    @property
    def at(self) -> str:
        return place_of(self.frame)


class ShardedValidation(Observation):
    subject: str  # the calls that made the loader
    at: str
    length: int
    padding: int
    is_unjoined: bool  # no collective has come in or after any pass over it


class UnreadShards(Fact):
    read: list[int]
    shards: int
    at: str


class SameSamples(Fact):
    """Ranks load the same samples, and make different inputs of them."""

    at: str


class SameRandomInput(Fact):
    at: str


class WholeDataSet(Fact):
    length: int
    at: str


class OwnShare(Fact):
    at: str


class PaddedValidation(Fact):
    padding: int
    length: int
    at: str


class SameBatches(Fact):
    steps: int  # how many steps were compared
    at: str
    has_loader: bool
    is_random: bool = False


class NeverReshuffled(Fact):
    at: str
    has_set_epoch: bool


class SplitDiffers(Fact):
    what: Literal["subset", "order"]
    at: str
