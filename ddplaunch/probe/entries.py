"""The flight recorder's entries as one record for each group. It calls nothing of torch's."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..protocol.frames import Frame
from ..protocol.observations import AT_ONCE, LATER, Collective, Group
from . import stacks
from .recorder import Entry

_KEPT = 24
_KEPT_FRAMES = 4
_ITEM_SIZES = {"Double": 8, "Long": 8, "ComplexFloat": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}
_TRANSFER = re.compile(r"nccl:(send|recv) \d+(?:->|<-)(\d+)")
_WRAPPERS = ("torch/distributed/distributed_c10d.py", "torch/distributed/c10d_logger.py")


@dataclass
class Registered:
    """What torch.distributed itself knows of a group."""

    ranks: list[int]  # global, in the group's order
    counter: int | None = None  # NCCL's count of collectives begun; None for other backends
    moved_last: bool = False  # so the entry for that count, if there is one, is still in the recorder
    timeout: float = math.inf
    comparable: bool = True
    has_gloo: bool = False
    is_foreign: bool = False  # its other members are no ranks of this job, whatever their numbers
    is_closed: bool = False  # destroyed or aborted


@dataclass
class Host:
    """What the entries' states have to be read against."""

    world: int
    is_in_call: bool = False  # the main thread is in code that could be starting a collective
    waits_on_host: bool = False
    backward_site: list[Frame] = field(default_factory=list)  # if the script has only one


def summarise(entries: Sequence[Entry], registered: Mapping[str, Registered], host: Host) -> list[Group]:
    """`entries` are oldest first, for each recorder."""
    by_group: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    by_group.update({(name, "nccl"): [] for name, known in registered.items() if known.counter is not None})
    for entry in entries:
        by_group[entry["process_group"][0], entry["profiling_name"].partition(":")[0]].append(entry)
    nccl_ids = [entry["record_id"] for entry in entries if entry["profiling_name"].startswith("nccl")]
    groups = []
    for (name, backend), own in by_group.items():
        if known := registered.get(name):
            members = [] if len(known.ranks) == host.world else sorted(known.ranks)
            group = Group(name, backend, known.timeout, members, comparable=known.comparable)
            # A group that was destroyed and made again can have the same name.
            current = [entry for entry in own if entry["pg_id"] == own[-1]["pg_id"]]
            _add_operations(group, current, known, host, latest_id=max(nccl_ids, default=0))
            if backend == "nccl":
                _add_counter(group, known, host, is_recorded=bool(nccl_ids))
            if known.is_foreign:  # all that can be said of a transfer there is that it is waited for
                group.collectives += [replace(transfer, peer=None) for transfer in group.transfers]
                group.transfers, group.comparable = [], False
            groups.append(_shortened(group))
    return groups


def _add_operations(group: Group, entries: list[Entry], known: Registered, host: Host, latest_id: int) -> None:
    transfers: Counter[tuple[str, int]] = Counter()
    # A batch has an entry for each of its parts, all with the same numbers. Only the closing one has a state.
    for _, same in itertools.groupby(entries, lambda entry: (entry["collective_seq_id"], entry["p2p_seq_id"])):
        batch = list(same)
        last, seq = batch[-1], batch[-1]["collective_seq_id"]
        operation = Collective(seq, last["profiling_name"].partition(":")[2], size_of(last), order=last["record_id"])
        if operation.name.endswith("_oop"):  # part of a batch whose closing entry, with the real name, is yet to come
            operation.name = ""
        operation.finished = last["retired"] or last["state"] == "completed" or known.is_closed
        if group.backend == "nccl" and not (last["retired"] or known.is_closed):
            _read_unretired(operation, last, host, is_latest=last["record_id"] == latest_id)
        if last.get("timeout_ms"):
            group.timeout = last["timeout_ms"] / 1000
        parts = [(entry, found) for entry in batch if (found := _TRANSFER.match(entry["profiling_name"]))]
        for entry, found in parts:
            name, peer = found[1], known.ranks[int(found[2])]
            transfers[name, peer] += 1
            part = replace(operation, seq=transfers[name, peer], name=name, peer=peer, size=size_of(entry))
            group.transfers.append(replace(part, is_batched=len(batch) > 1))
        if group.backend == "nccl" and group.entered and seq > group.entered + (not parts):
            group.comparable = False  # a number went to a captured collective, or on old torch to a batch
        if not parts and (seq > group.entered or not group.entered) and seq:
            group.collectives.append(operation)
        group.entered = seq


def _read_unretired(operation: Collective, entry: Entry, host: Host, *, is_latest: bool) -> None:
    may_be_starting = is_latest and host.is_in_call
    if host.waits_on_host:
        operation.finished = not may_be_starting
    elif operation.finished and may_be_starting:
        # NCCL connects on the host, before the entry's event is recorded. Until then the event reads as done.
        operation.finished, operation.in_set_up = False, True
    if not operation.finished and "frames" in entry:
        frames = stacks.frames_at(
            [(frame["filename"], frame["line"], frame["name"]) for frame in entry["frames"][::-1]]
        )
        is_from_backward = not frames or entry.get("thread_name", "").startswith("pt_autograd")
        own = [frame for frame in frames if frame.user][-_KEPT_FRAMES:]
        operation.frames = own or (host.backward_site if is_from_backward else [])
        operation.awaited = LATER if is_from_backward else _how_awaited(frames)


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


def _add_counter(group: Group, known: Registered, host: Host, *, is_recorded: bool) -> None:
    """NCCL's counter moves first, then its communicator is set up, and only then is the entry made."""
    counter = known.counter or 0
    if counter > group.entered:
        is_unrecorded = known.moved_last and (is_recorded or counter == 1)
        if is_unrecorded and host.is_in_call and group.comparable and not known.is_closed:
            group.collectives.append(Collective(counter, "", in_set_up=True))
        group.entered = counter


def size_of(entry: Entry) -> int:
    inputs = zip(entry["input_sizes"], entry.get("input_dtypes", []), strict=False)
    return sum(math.prod(shape) * _ITEM_SIZES.get(dtype, 1) for shape, dtype in inputs)


def _shortened(group: Group) -> Group:
    """Keeps the oldest unfinished operations and the latest; and frames only where they may be shown."""
    older, latest = group.collectives[:-_KEPT], group.collectives[-_KEPT:]
    group.collectives = [collective for collective in older if not collective.finished][:_KEPT] + latest
    counts = {(transfer.name, transfer.peer): transfer for transfer in group.transfers}.values()
    unfinished = [transfer for transfer in group.transfers if not transfer.finished][:_KEPT]
    group.transfers = unfinished + [transfer for transfer in counts if transfer not in unfinished]
    for operations in (group.collectives, group.transfers):
        for operation in [each for each in operations if not each.finished][_KEPT_FRAMES:]:
            operation.frames = []
    return group
