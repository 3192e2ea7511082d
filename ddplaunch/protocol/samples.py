"""What ranks sample so that silent mistakes can be found. Fingerprints only: never the user's data."""

from dataclasses import dataclass

from .frames import Frame
from .observations import Observation


@dataclass
class WeightSample:
    update: int  # made by then
    layout: int  # a hash of the names of the parameters that were sampled
    sums: list[float]  # of a few elements of each parameter, in a few buckets
    rounding: list[float]  # what a sum may differ by, and mean nothing
    rates: list[float]  # of learning
    bypassed: int  # updates so far whose backward pass came from a forward pass past the wrapper
    unsynced: int  # or from one under no_sync


class Replica(Observation):
    subject: str  # DDP models count from 0, in the order of their wrapping
    members: list[int]  # empty for the whole job
    samples: list[WeightSample]  # the first and the latest
    strays: list[str]  # parameters that are trained, and that DDP does not know
    backward: Frame | None
    loaded_at: Frame | None  # of a `load_state_dict` since the wrapping
    loads: int
    moves_weights: bool  # the script sends tensors like them by itself, as local SGD does


class FirstBatches(Observation):
    """Hashes by step."""

    members: list[int]  # of its data-parallel group; empty for the whole job
    inputs: dict[int, int]  # of the model
    batches: dict[int, int]  # from the loader, labels too
    losses: dict[int, int]
    frame: Frame | None  # of the loader, or else of the forward pass
    is_split_inside: bool  # the forward pass has collectives, as with sequence parallelism
    has_dropout: bool  # so that equal batches can give different losses


class Reshuffling(Observation):
    """From two passes in a row over a shuffling loader, both of which were trained on."""

    is_repeated: bool
    has_set_epoch: bool  # its sampler has such a method
    frame: Frame | None


class Sharding(Observation):
    """Of the first loader that was trained on, if a DistributedSampler shards it."""

    members: list[int]
    replicas: int  # as the sampler has them
    shard: int
    length: int  # of the whole data set
    subset: int  # a hash of the indices that it is cut down to; 0 for none
    seed: int | None  # with the epoch; None without shuffling
    loader: Frame | None
    split: Frame | None


class Learning(Observation):
    subject: str  # the model
    unheld: list[str]  # parameters that get gradients and stay as they are, while an optimizer holds others in vain
    optimizer: Frame | None


class SavedFiles(Observation):
    first_at: dict[str, int]  # for the first few paths, the updates made by their first save
    frames: dict[str, Frame]
