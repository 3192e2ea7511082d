"""A rank's recent collectives and who called them. It is costly to get, so it is asked for only once a job is lost."""

from dataclasses import dataclass, field
from typing import Literal

from .frames import Frame


@dataclass
class Caller:
    """One kind of collective at one place."""

    name: str  # empty if only the place is known
    size: int  # input bytes
    frames: list[Frame] = field(default_factory=list)  # the user's, and the library's that made the call; or unknown
    by: Literal["script", "forward", "backward"] = "script"  # the last two are DDP's and FSDP's own
    thread: Literal["main", "async_save", "other"] = "main"


@dataclass
class GroupHistory:
    name: str
    backend: str
    members: list[int]  # empty for the whole job
    first_seq: int
    calls: list[int]  # positions in `callers`
    steps: list[int]  # for each call, the backward passes begun by then


@dataclass
class Epoch:
    at: str  # its loader's line
    number: int  # its number among the epochs of that line
    batches: int  # batches drawn so far
    is_exhausted: bool
    length: int  # 0 if unknown
    passes: int  # backward passes made during the epoch
    has_collectives: bool
    is_abandoned: bool  # the script left the epoch before its end


@dataclass
class History:
    callers: list[Caller] = field(default_factory=list)
    groups: list[GroupHistory] = field(default_factory=list)  # the one with the latest call comes last
    wrapping: dict[str, str] = field(default_factory=dict)  # tensors of a model that DDP has begun to wrap, by name

    epochs: list[Epoch] = field(default_factory=list)  # the latest epochs
    # These come from the rank's page of counters, which outlives it.
    forwards_without_grad: int = 0
    exchanges: int = 0
    tensor: str = ""  # the size and type of the tensor in the latest exchange
