"""What ranks sample of their weights, and the facts that are found in it. Sums only: never the weights."""

from dataclasses import dataclass, field
from typing import Literal

from ...protocol.frames import Frame
from ...protocol.observations import Fact, Observation


@dataclass
class WeightSample:
    update: int  # made by then
    layout: int  # a hash of the names of the parameters that were sampled
    sums: list[float]  # of a few elements of each parameter, in a few buckets
    rounding: list[float]  # what a sum may differ by, and mean nothing
    rates: list[float]  # of learning
    bypassed: int  # updates so far whose backward pass came from a forward pass past the wrapper
    unsynced: int  # or from one under no_sync
    loads: int = 0  # by `load_state_dict` so far. Counted here, since the ranks' records are of different ages
    is_averaged: bool = True  # neither holds for the latest update
    is_whole: bool = True  # it covers every tensor
    is_late: bool = False  # taken at a save or at the end, when the script may have changed the weights on purpose
    outside: list[float] = field(default_factory=list)  # sums and norms of what optimizers train outside DDP


class Replica(Observation):
    subject: str  # DDP models count from 0, in the order of their wrapping
    members: list[int]  # empty for the whole job
    samples: list[WeightSample]  # the first and the latest
    strays: list[str]  # parameters that are trained, and that DDP does not know
    backward: Frame | None
    loaded_at: Frame | None  # of a `load_state_dict` since the wrapping
    loads: int
    moves_weights: bool  # the script sends tensors like them by itself, as local SGD does
    updates: int = 0  # its own, when this was sent
    until: int | None = None  # the job's updates then; None once the model is gone
    wrapped: int = 1  # DDP models so far
    skipped: int = 0  # tensors that DDP ignores, or that cannot be read
    why_not: str = ""  # its replicas need not be equal
    zero_rate_since: int | None = None  # the first of the samples in a row at which the learning rate was 0
    optimizer: Frame | None = None  # of the first optimizer that trains something outside DDP, or else of the first


class Unwrapped(Observation):
    """What the optimizers train, in a job with a process group and no wrapper."""

    samples: list[WeightSample]  # none once a model is wrapped, or an optimizer replaced
    settings: int = 0  # a hash of the optimizers' kinds and first settings
    optimizer: Frame | None = None
    # They have changed between steps, or the script has exchanged a tensor as large as them, or of an unknown size.
    may_move_weights: bool = False
    steps_sampled: int = 0
    steps_with_exchange: int = 0  # those of them in which it exchanged more than a few metrics
    first_batch: int = 0  # a hash; 0 if unknown
    shard: int | None = None  # that it trains on, if a DistributedSampler makes one for each rank
    is_reshuffled: bool = False  # that sampler has had another seed
    first_save: int = 0  # a hash of its path; 0 if there was none


class Learning(Observation):
    subject: str  # the model
    unheld: list[str]  # parameters that get gradients and stay as they are, while an optimizer holds others in vain
    optimizer: Frame | None
    is_certain: bool  # it holds nothing of the model, or dead copies of just these


ReplicaCause = Literal[
    "past_wrapper", "unknown_to_ddp", "learning_rate", "loaded", "no_sync", "never_synced", "unknown"
]


class ReplicasDiffer(Fact):
    cause: ReplicaCause
    since: int  # the first update after which a sample differed
    at: str
    parameters: list[str]  # that DDP does not know
    sides: dict[str, list[int]]  # the ranks for each learning rate; or under "loaded", those that loaded weights


class NeverAveraged(Fact):
    """The weights of a model without a wrapper differ between the ranks."""

    update: int  # of the latest sample
    at: str  # where the optimizer was made
    is_certain: bool  # that the ranks are meant to train one model


class NotLearning(Fact):
    parameters: list[str]
    at: str  # where the optimizer was made


class TrainedOutsideDdp(Fact):
    at: str  # where the optimizer was made


class DifferAtTheEnd(Fact):
    equal_at: int  # the last update after which they were seen to be equal


class ZeroLearningRate(Fact):
    since: int
    updates: int
    at: str
