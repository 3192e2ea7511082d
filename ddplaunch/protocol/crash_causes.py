"""Causes of a crash that the rank's own state proves. Their names and fields are public, as `facts` in the report."""

from dataclasses import dataclass, field
from typing import Literal

from .observations import Fact, Observation


class AttributeOfModule(Fact):
    """The DDP wrapper lacks it, and the module inside has it."""

    name: str


class NotWrapped(Fact):
    """The script asks a plain module for what only DDP has."""

    name: str


class KeysDifferByPrefix(Fact):
    name: str  # the prefix
    is_in_checkpoint: bool  # and not in the model


class EmptyLoader(Observation):
    subject: str  # its line
    samples: int | None  # of this rank, if they are known
    shards: int
    batch_size: int  # if a smaller batch is dropped; otherwise 0
    step: int = 0
    length: int | None = None  # of the data set, if it is known


class WrittenMeanwhile(Fact):
    """The file that the rank could not read was being written by another process."""

    path: str


class MadeMeanwhile(Fact):
    """The folder that the rank could not make had just been made."""

    path: str


class StaleRendezvous(Observation):
    subject: str  # the file


class WorkerKilled(Fact):
    oom_kills: int | None  # since the rank began
    memory_free: int
    memory_limit: int
    shm_used: int
    shm_total: int


class TwoGpus(Fact):
    gpus: list[int]


class LocalRankNotPassed(Fact):
    """The script has an argument for its local rank, and nothing has set it."""

    name: str  # of its attribute


class LoadedBeforeTraining(Observation):
    at: str
    has_optimizer: bool  # its state was loaded, and not only the trained weights


class LoadedOntoGpu(Observation):
    subject: str  # the GPU, as the host's mask names it
    at: str


@dataclass
class Holder:
    pid: int
    size: int
    rank: int | None = None  # if it is one of the job's


MemoryCause = Literal["", "large_batch", "growth", "gradients_in_evaluation", "checkpoint", "first_update"]


class OutOfGpuMemory(Fact):
    """In bytes. The first four parts add up to the allocator's own figure."""

    gpu: str
    weights: int
    gradients: int
    optimizer_state: int
    rest: int
    unused: int  # reserved by the allocator
    outside: int  # of the allocator: CUDA's context, NCCL's buffers, and other processes
    total: int
    requested: int
    others: list[Holder] = field(default_factory=list)
    cause: MemoryCause = ""
    before: int = 0  # the elements of the largest earlier batch, or the bytes that were held at an early update
    now: int = 0
    updates: int = 0  # between those two
    at: str = ""  # of the load
    loaders: list[int] = field(default_factory=list)  # the ranks that have loaded onto this GPU, if several have
