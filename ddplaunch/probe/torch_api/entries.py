"""A group's operations in terms that are the same for every backend, and their summary. It calls nothing of torch's."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...protocol.frames import Frame
from ...protocol.observations import AT_ONCE, LATER, Collective, Group
from .. import stacks
from .recorder import Entry

_KEPT = 24
_KEPT_FRAMES = 4
_ITEM_SIZES = {"Double": 8, "Long": 8, "ComplexFloat": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}
_WRAPPERS = ("torch/distributed/distributed_c10d.py", "torch/distributed/c10d_logger.py")


@dataclass(slots=True)
class RecordedOperation:
    """A collective, a send or a receive."""

    name: str
    seq: int  # a collective's number in its group; for a transfer, that of the collective before it
    size: int  # bytes
    finished: bool
    record_id: int
    time_ns: int
    is_from_autograd: bool  # called on the thread that runs a GPU's backward pass
    frames: list[Entry] | None  # the recorder's, innermost first, if they were asked for
    peer: int | None = None  # of a transfer, by its rank in the group
    is_batched: bool | None = False  # None if only its frames can tell
    in_set_up: bool = False

    @property
    def sites(self) -> list[stacks.Site]:
        return [(frame["filename"], frame["line"], frame["name"]) for frame in reversed(self.frames or [])]


@dataclass
class Registered:
    """What torch.distributed itself, and our hooks in it, know of one backend of one group."""

    name: str
    ranks: list[int]  # global, in the group's order
    counter: int | None = None  # the backend's own count of collectives begun, if it keeps one
    moved_last: bool = False  # the counter was among the last to move, so its entry, if any, is still recorded
    timeout: float = math.inf
    survives_timeouts: bool = False  # a timeout raises in the script
    has_failed: bool = False  # its watchdog has seen a timeout or an error
    failed_calls: int = 0  # the calls that have raised in the backend
    failed_at_ns: int = 0  # when the last of those calls raised
    comparable: bool = True
    has_batches: bool = False
    is_foreign: bool = False  # its other members are no ranks of this job, whatever their numbers
    is_closed: bool = False  # destroyed or aborted


@dataclass
class Host:
    """The state of the rank's host side, which is needed to interpret the recorder's entries."""

    world: int
    now_ns: int = 0
    is_in_call: bool = False  # the main thread is in code that could be starting a collective
    waits_on_host: bool = False
    captured_until_ns: int = 0  # when the last capture of a CUDA graph ended
    backward_site: list[Frame] = field(default_factory=list)  # the script's call of backward, if it has only one


def size_of(entry: Entry, side: str = "input") -> int:
    tensors = zip(entry[f"{side}_sizes"], entry.get(f"{side}_dtypes", []), strict=False)
    return sum(math.prod(shape) * _ITEM_SIZES.get(dtype, 1) for shape, dtype in tensors)


def summarise(backend: str, operations: Sequence[RecordedOperation], known: Registered, host: Host) -> Group:
    """`operations` are oldest first."""
    members = [] if len(known.ranks) == host.world else sorted(known.ranks)
    group = Group(known.name, backend, known.timeout, members, comparable=known.comparable)
    transfers: Counter[tuple[str, int]] = Counter()
    for operation in operations:
        told = _described(operation, backend, known, host)
        if operation.peer is None:
            group.collectives.append(told)
        else:
            told.peer = known.ranks[operation.peer]
            transfers[told.name, told.peer] += 1
            told.seq = transfers[told.name, told.peer]
            group.transfers.append(told)
        group.entered = max(group.entered, operation.seq)
    if known.is_foreign:  # all that can be said of a transfer there is that it is waited for
        group.collectives += [replace(transfer, peer=None) for transfer in group.transfers]
        group.transfers, group.comparable = [], False
    return _shortened(group)


def _described(operation: RecordedOperation, backend: str, known: Registered, host: Host) -> Collective:
    told = Collective(operation.seq, operation.name, operation.size, order=operation.time_ns)
    told.finished = operation.finished or known.is_closed
    told.is_batched = operation.is_batched is not False
    if told.finished or backend == "gloo":  # gloo's caller waits on the spot, so its stack says the rest
        return told
    told.in_set_up = operation.in_set_up
    if operation.frames is None:
        return told
    frames = stacks.frames_at(operation.sites)
    is_from_backward = not frames or operation.is_from_autograd
    own = [frame for frame in frames if frame.user][-_KEPT_FRAMES:]
    told.frames = own or (host.backward_site if is_from_backward else [])
    told.awaited = LATER if is_from_backward else _how_awaited(frames)
    if operation.is_batched is None:
        told.is_batched = _may_be_batched(frames, known)
        if told.is_batched:  # the parts of a batch run together, so none is queued behind another
            told.awaited = ""
    return told


def _may_be_batched(frames: list[Frame], known: Registered) -> bool:
    called = {frame.function for frame in frames if frame.file.endswith(_WRAPPERS)}
    if called & {"send", "recv"}:
        return False
    return known.has_batches or "batch_isend_irecv" in called or not called & {"isend", "irecv"}


def _how_awaited(frames: list[Frame]) -> str:
    """The recorder does not say whether a call was asynchronous, so this goes by the calling line. In doubt it was."""
    callers = [frame for frame in frames if not frame.file.endswith(_WRAPPERS)]
    if not callers:
        return ""
    caller, called = callers[-1], [frame.function for frame in frames[frames.index(callers[-1]) + 1 :]]
    if "torch/distributed/fsdp/" in caller.file or caller.file.endswith("torch/nn/parallel/distributed.py"):
        return LATER if "async_op" not in caller.code else ""
    code = caller.code.partition("#")[0].strip()
    if not called:  # torch's C++ made the call
        return ""
    if code.endswith(").wait()"):
        return AT_ONCE
    is_asynchronous = {"isend", "irecv", "batch_isend_irecv"} & set(called) and not {"send", "recv"} & set(called)
    is_plain_call = code.endswith(")") and "async_op" not in code and "*" not in code
    return AT_ONCE if is_plain_call and not is_asynchronous else ""


def _shortened(group: Group) -> Group:
    """Keeps the oldest unfinished operations and the latest; and frames only where they may be shown."""
    older, latest = group.collectives[:-_KEPT], group.collectives[-_KEPT:]
    group.collectives = [collective for collective in older if not collective.finished][:_KEPT] + latest
    counts = {(transfer.name, transfer.peer): transfer for transfer in group.transfers}.values()
    unfinished = [transfer for transfer in group.transfers if not transfer.finished][:_KEPT]
    group.transfers = unfinished + [transfer for transfer in counts if transfer not in unfinished]
    for operations in (group.collectives, group.transfers):
        for operation in [call for call in operations if not call.finished][_KEPT_FRAMES:]:
            operation.frames = []
    return group
