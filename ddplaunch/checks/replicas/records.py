"""What ranks sample of their weights, and the facts that are found in it. Sums only: never the weights."""

from dataclasses import dataclass, field
from typing import Literal

from ...protocol.frames import Frame
from ...protocol.observations import Fact, Observation


@dataclass
class WeightSample:
    update: int  # the updates made before this sample
    layout: int  # a hash of the names of the parameters that were sampled
    sums: list[float]  # sums over a few elements of each parameter, in a few buckets
    rounding: list[float]  # what a sum may differ by, and mean nothing
    rates: list[float]  # the learning rates
    bypassed: int  # updates so far whose backward pass came from a forward pass past the wrapper
    unsynced: int  # updates so far whose backward pass came from a forward pass under no_sync
    loads: int = 0  # `load_state_dict` calls so far; kept here, since the ranks' records are of different ages
    is_averaged: bool = True  # the latest update was neither bypassed nor unsynced
    is_whole: bool = True  # it covers every tensor
    is_late: bool = False  # taken at a save or at the end, when the script may have changed the weights on purpose
    outside: list[float] = field(default_factory=list)  # sums and norms of what optimizers train outside DDP


class Replica(Observation):
    subject: str  # DDP models count from 0, in the order of their wrapping
    members: list[int]  # empty for the whole job
    samples: list[WeightSample]  # the first two samples and the latest ones
    strays: list[str]  # parameters that are trained, and that DDP does not know
    backward: Frame | None
    loaded_at: Frame | None  # the line of a `load_state_dict` since the wrapping
    loads: int
    moves_weights: bool  # the script sends tensors like them by itself, as local SGD does
    updates: int = 0  # this model's updates when the record was sent
    until: int | None = None  # the job's updates then; None once the model is gone
    wrapped: int = 1  # DDP models so far
    skipped: int = 0  # tensors that DDP ignores, or that cannot be read
    why_not: str = ""  # why its replicas need not be equal, if so
    zero_rate_since: int | None = None  # the first of the samples in a row at which the learning rate was 0
    optimizer: Frame | None = None  # the line of the first optimizer that trains outside DDP, or else of the first


class Unwrapped(Observation):
    """What the optimizers train, in a job with a process group and no wrapper."""

    samples: list[WeightSample]  # none once a model is wrapped, or an optimizer replaced
    settings: int = 0  # a hash of the optimizers' kinds and first settings
    optimizer: Frame | None = None
    # True if weights changed between steps, or the script exchanged a tensor as large as them or of unknown size.
    may_move_weights: bool = False
    steps_sampled: int = 0
    steps_with_exchange: int = 0  # sampled steps in which the script exchanged more than a few metrics
    first_batch: int = 0  # a hash; 0 if unknown
    shard: int | None = None  # this rank's shard, if a DistributedSampler makes one for each rank
    is_reshuffled: bool = False  # that sampler has had another seed
    first_save: int = 0  # a hash of the first save's path; 0 if there was none
    has_taken_state: bool = False  # it has called a module's `state_dict` since training began


class Learning(Observation):
    subject: str  # the model
    unheld: list[str]  # parameters that get gradients and stay as they are, while an optimizer holds others in vain
    optimizer: Frame | None
    is_certain: bool  # the optimizer holds nothing of the model, or dead copies of just `unheld`


ReplicaCause = Literal[
    "past_wrapper", "unknown_to_ddp", "learning_rate", "loaded", "no_sync", "never_synced", "unknown"
]


class ReplicasDiffer(Fact):
    cause: ReplicaCause
    since: int  # the first update after which a sample differed
    at: str
    parameters: list[str]  # the trained parameters that DDP does not know
    sides: dict[str, list[int]]  # the ranks for each learning rate; or under "loaded", those that loaded weights


class NeverAveraged(Fact):
    """The weights of a model without a wrapper differ between the ranks."""

    update: int  # the update of the latest sample
    at: str  # where the optimizer was made
    is_certain: bool  # the ranks are surely meant to train one model


class NotLearning(Fact):
    parameters: list[str]
    at: str  # where the optimizer was made


class TrainedOutsideDdp(Fact):
    at: str  # where the optimizer was made


class DifferAtTheEnd(Fact):
    equal_at: int  # the last update after which the replicas were seen to be equal


class ZeroLearningRate(Fact):
    since: int
    updates: int
    at: str
