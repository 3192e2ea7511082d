"""Causes of a crash that the rank's own state proves. Their names and fields are public, as `facts` in the report."""

from dataclasses import dataclass, field
from typing import Literal

from .observations import Fact, Observation


class AttributeOfModule(Fact):
    """The script asks the DDP wrapper for an attribute that only the module inside has."""

    name: str


class NotWrapped(Fact):
    """The script asks a plain module for what only DDP has."""

    name: str


class KeysDifferByPrefix(Fact):
    name: str  # the prefix
    is_in_checkpoint: bool  # the checkpoint's keys have the prefix, and the model's do not


class EmptyLoader(Observation):
    subject: str  # the loader's line
    samples: int | None  # this rank's samples, if they are known
    shards: int
    batch_size: int  # 0 unless a smaller batch is dropped
    step: int = 0
    length: int | None = None  # the data set's length, if it is known


class WrittenMeanwhile(Fact):
    """A fact that names a file which the rank could not read while another process was writing it."""

    path: str


class MadeMeanwhile(Fact):
    """The folder that the rank could not make had just been made."""

    path: str


class StaleRendezvous(Observation):
    subject: str  # the file


class WorkerKilled(Fact):
    oom_kills: int | None  # out-of-memory kills since the rank began
    memory_free: int
    memory_limit: int
    shm_used: int
    shm_total: int


class TwoGpus(Fact):
    gpus: list[int]


class LocalRankNotPassed(Fact):
    """The script has an argument for its local rank, and nothing has set it."""

    name: str  # the name of that argument's attribute


class LoadedBeforeTraining(Observation):
    at: str
    has_optimizer: bool  # an optimizer's state was loaded, and not only the trained weights


class LoadedOntoGpu(Observation):
    subject: str  # the GPU, as the host's mask names it
    at: str


@dataclass
class Holder:
    pid: int
    size: int
    rank: int | None = None  # None unless the process is one of the job's ranks


MemoryCause = Literal["", "large_batch", "growth", "gradients_in_evaluation", "checkpoint", "first_update"]


class OutOfGpuMemory(Fact):
    """What filled the GPU, in bytes. `weights` to `rest` add up to the allocator's own figure."""

    gpu: str
    weights: int
    gradients: int
    optimizer_state: int
    rest: int
    unused: int  # reserved by the allocator
    outside: int  # memory outside the allocator: CUDA's context, NCCL's buffers, and other processes
    total: int
    requested: int
    others: list[Holder] = field(default_factory=list)
    cause: MemoryCause = ""
    before: int = 0  # the elements of the largest earlier batch, or the bytes that were held at an early update
    now: int = 0
    updates: int = 0  # the updates between `before` and `now`
    at: str = ""  # the line of the load
    loaders: list[int] = field(default_factory=list)  # the ranks that have loaded onto this GPU, if several have
