"""An adapter for each of torch.distributed's backends, so that the rest of the probe gets the same facts from all.

                     gloo                  ProcessGroupNCCL          nccl2 and nccl-lazy
who records          itself; from 2.16     itself, once its          a hook of torch's, before the backend
                     as for nccl2          communicator is set up    has seen the call
an entry finishes    when the call does    when its CUDA event does  when the watchdog looks, once a second
a batch of sends     has no entries used   shares one number, and    looks like single sends; on torch 2.15
                                           has a closing entry       they read as finished at once
a captured call      -                     takes a number; some      takes no number, and leaves no entry
                                           leave an entry for ever
a call that raises   as for nccl2, from    leaves nothing            takes a number, and its entry never
                     2.16                                            finishes
a new timeout        -                     is in later entries       is in no entry
"""

import itertools
import math
import re
import sys
from abc import ABC, abstractmethod
from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, ClassVar

from ...protocol.observations import Collective, Group
from . import recorder
from .entries import Host, RecordedOperation, Registered, size_of, summarise
from .recorder import Entry, GroupStatus, Recorder

_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")


class Dump:
    """One reading of a recorder."""

    def __init__(self, entries: list[Entry], statuses: dict[int, GroupStatus] | None, since_ns: int = 0) -> None:
        """Entries from before `since_ns` are of an earlier default group."""
        self.entries = [entry for entry in entries if entry["time_created_ns"] >= since_ns]
        self.statuses = statuses
        self.has_lost_none = len(self.entries) < len(entries) or not entries or entries[0]["record_id"] == 0
        self._by_group: dict[str, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            self._by_group[entry["process_group"][0]].append(entry)

    def entries_of(self, group_name: str) -> list[Entry]:
        own = self._by_group[group_name]
        # A group that was destroyed and made again can have the same name.
        return [entry for entry in own if entry["pg_id"] == own[-1]["pg_id"]]


def number_apart(group_name: str, first: Dump, second: Dump) -> bool:
    """torch's hook counts the collectives of a group's two backends together, though ranks may interleave them freely.

    Gives each backend's entries numbers of their own. False if both recorders have lost entries, so that it cannot.
    """
    if not (first.has_lost_none or second.has_lost_none):
        return False
    shared = {
        dump: sorted(entry["collective_seq_id"] for entry in dump.entries_of(group_name) if not entry["is_p2p"])
        for dump in (first, second)
    }
    for dump, other in ((first, second), (second, first)):
        for entry in dump.entries_of(group_name):
            seq = entry["collective_seq_id"]
            own = bisect(shared[dump], seq) if dump.has_lost_none else seq - bisect(shared[other], seq)
            entry["collective_seq_id"] = own
    return True


@dataclass(frozen=True)
class Adapter(ABC):
    """Reads one kind of backend. It holds nothing of torch's, which would keep a destroyed backend alive."""

    kind: ClassVar[str]  # "gloo" or "nccl", which is all that a verdict needs to know
    queries_events: ClassVar[bool] = False  # reading its entries calls CUDA
    recorder: Recorder
    is_hooked: bool = False  # torch's hook records it, and not the backend itself

    def is_recorded(self, group_name: str) -> bool:
        return self.recorder.exists() and group_name in self.recorder.group_names()

    @abstractmethod
    def refresh(self, known: Registered, backend: Any) -> None:
        """Bring `known` up to date, by plain reads that make no CUDA call."""

    @abstractmethod
    def operations(self, dump: Dump, known: Registered, host: Host) -> list[RecordedOperation]:
        """Return the group's operations, oldest first."""

    def group(self, operations: Sequence[RecordedOperation], dump: Dump, known: Registered, host: Host) -> Group:
        group = summarise(self.kind, operations, known, host)
        group.failed_calls = known.failed_calls if self.is_hooked else 0
        return group


def _name_of(entry: Entry) -> str:
    return str(entry["profiling_name"].partition(":")[2])


def _operation(entry: Entry, *, finished: bool) -> RecordedOperation:
    return RecordedOperation(
        _name_of(entry),
        entry["collective_seq_id"],
        size_of(entry),
        finished,
        entry["record_id"],
        entry["time_created_ns"],
        entry.get("thread_name", "").startswith("pt_autograd"),
        entry.get("frames"),
    )


def _from_hook(entries: Sequence[Entry], known: Registered) -> list[RecordedOperation]:
    """torch's hook retires only what has succeeded. A call that the backend refused must not look like a wait."""
    finished = (entry["collective_seq_id"] for entry in entries if entry["retired"] and not entry["is_p2p"])
    finished_seq = max(finished, default=0)
    operations = []
    for entry in entries:
        is_overtaken = not entry["is_p2p"] and entry["collective_seq_id"] < finished_seq
        may_have_failed = entry["time_created_ns"] < known.failed_at_ns
        operations.append(_operation(entry, finished=entry["retired"] or is_overtaken or may_have_failed))
    return operations


@dataclass(frozen=True)
class Gloo(Adapter):
    kind = "gloo"

    def is_recorded(self, group_name: str) -> bool:
        # Up to torch 2.15 gloo lists itself in the recorder before it has been given its name.
        return self.recorder.exists() and bool(self.recorder.group_names())

    def refresh(self, known: Registered, backend: Any) -> None:
        known.timeout, known.survives_timeouts = backend.options._timeout.total_seconds(), True

    def operations(self, dump: Dump, known: Registered, host: Host) -> list[RecordedOperation]:
        # A send is left out: it blocks the host, whose stack shows it, and it is retired only if it is waited for.
        entries = [entry for entry in dump.entries_of(known.name) if not entry["is_p2p"]]
        if not self.is_hooked:
            return [_operation(entry, finished=entry["retired"] or entry["state"] == "completed") for entry in entries]
        operations = _from_hook(entries, known)
        for operation in operations:
            operation.finished |= (host.now_ns - operation.time_ns) / 1e9 > known.timeout  # gloo has given it up
        return operations


@dataclass(frozen=True)
class LegacyNccl(Adapter):
    """`ProcessGroupNCCL`: what "nccl" means up to torch 2.14."""

    kind = "nccl"
    queries_events = True

    def is_recorded(self, group_name: str) -> bool:
        # A group is listed only once its communicator is set up, which may be what hangs.
        return self.recorder.exists() and recorder.size() > 0

    def refresh(self, known: Registered, backend: Any) -> None:
        known.counter = backend._get_sequence_number_for_group()
        known.timeout = backend.options._timeout.total_seconds()
        known.survives_timeouts = recorder.survives_timeouts()

    def operations(self, dump: Dump, known: Registered, host: Host) -> list[RecordedOperation]:
        operations: list[RecordedOperation] = []
        for _, same in itertools.groupby(dump.entries_of(known.name), itemgetter("collective_seq_id", "p2p_seq_id")):
            batch = list(same)
            whole = self._closing_operation(batch, host, is_latest=batch[-1] is dump.entries[-1])
            transfers = [
                replace(whole, name=found[1], peer=int(found[2]), size=size_of(entry), is_batched=len(batch) > 1)
                for entry in batch
                if (found := _TRANSFER.match(_name_of(entry)))
            ]
            if transfers:
                operations += transfers
            elif whole.seq > (operations[-1].seq if operations else 0):
                operations.append(whole)
        return operations

    def _closing_operation(self, batch: list[Entry], host: Host, *, is_latest: bool) -> RecordedOperation:
        """A batch has an entry for each of its parts, and only the closing one has a state."""
        last = batch[-1]
        is_over = last["retired"] or last["time_created_ns"] < host.captured_until_ns  # captured ones never retire
        operation = _operation(last, finished=is_over or last["state"] == "completed")
        operation.time_ns = batch[0]["time_created_ns"]
        if operation.name.endswith("_oop"):  # a part, so the closing entry with the real name is yet to come
            operation.name = ""
        may_be_starting = is_latest and host.is_in_call
        if is_over:
            return operation
        if host.waits_on_host:  # no watchdog retires entries, and their states are those of reused events
            operation.finished = not may_be_starting
        elif operation.finished and may_be_starting:
            # NCCL connects on the host, before the entry's event is recorded. Until then the event reads as done.
            operation.finished, operation.in_set_up = False, True
        return operation

    def group(self, operations: Sequence[RecordedOperation], dump: Dump, known: Registered, host: Host) -> Group:
        group = super().group(operations, dump, known, host)
        for before, after in itertools.pairwise(operations):
            if before.seq and after.seq > before.seq + (after.peer is None):
                group.comparable = False  # a number went to a captured collective, or on old torch to a batch
        # The counter moves first, then the communicator is set up, and only then is the entry made.
        counter = known.counter or 0
        if counter > group.entered:
            is_unrecorded = known.moved_last and (bool(dump.entries) or counter == 1)
            if is_unrecorded and host.is_in_call and group.comparable and not known.is_closed:
                group.collectives.append(Collective(counter, "", in_set_up=True))
            group.entered = counter
        group.timeout = self._enforced_timeout(group, dump, known)
        return group

    def _enforced_timeout(self, group: Group, dump: Dump, known: Registered) -> float:
        latest = dump.entries_of(known.name)[-1:]
        if not latest or any(collective.in_set_up for collective in (*group.collectives, *group.transfers)):
            return known.timeout
        status = dump.statuses.get(latest[0]["pg_id"]) if dump.statuses else None
        if status and status.queued == status.finished:  # the watchdog has nothing to time out
            return math.inf
        return float(latest[0].get("timeout_ms", 0)) / 1000 or known.timeout


@dataclass(frozen=True)
class Nccl2(Adapter):
    """`ProcessGroupNCCL2`, which "nccl" means from torch 2.15, and `ProcessGroupNCCLLazy`, which wraps it."""

    kind = "nccl"
    is_hooked: bool = True
    # The legacy backend's names, where the two differ for one call of NCCL's.
    _NAMES: ClassVar[dict[str, str]] = {"barrier": "all_reduce_barrier", "all_to_all_single": "all_to_all"}

    def refresh(self, known: Registered, backend: Any) -> None:
        options = backend.options
        known.counter, known.timeout = sequence_number(backend), options._timeout.total_seconds()
        known.has_failed = backend.get_error().name != "SUCCESS"
        # Even with error handling off, the first call after a timeout raises.
        is_raised = recorder.survives_timeouts() or not recorder.enforces_timeouts()
        known.survives_timeouts = is_raised or getattr(options, "enable_reconfigure", False)

    def operations(self, dump: Dump, known: Registered, host: Host) -> list[RecordedOperation]:
        entries = dump.entries_of(known.name)
        operations = _from_hook(entries, known)
        for entry, operation in zip(entries, operations, strict=True):
            operation.name = self._NAMES.get(operation.name, operation.name)
            if found := _TRANSFER.match(operation.name):
                operation.name, operation.peer, operation.is_batched = found[1], int(found[2]), None
                operation.size = size_of(entry, "input" if found[1] == "send" else "output")
            operation.finished |= known.has_failed and known.survives_timeouts  # the script goes on without the group
            # Without a watchdog, what nobody waits for on the host is retired only by its group's next call.
            operation.finished |= host.waits_on_host and host.is_in_call and entry is not dump.entries[-1]
        if operations and host.is_in_call and entries[-1] is dump.entries[-1]:
            operations[-1].in_set_up = self._connects(operations, entries)
        return operations

    def _connects(self, operations: Sequence[RecordedOperation], entries: Sequence[Entry]) -> bool:
        """NCCL connects on the host, in a group's first collective and in its first transfer with each peer."""
        last = operations[-1]
        if last.peer is None:
            return last.seq == 1
        transfers = [(operation.name, operation.peer) for operation in operations if operation.peer is not None]
        return len(transfers) == entries[-1]["p2p_seq_id"] and transfers.count((last.name, last.peer)) == 1

    def group(self, operations: Sequence[RecordedOperation], dump: Dump, known: Registered, host: Host) -> Group:
        group = super().group(operations, dump, known, host)
        if not operations:  # other groups' entries have pushed this group's out of the recorder
            group.entered = known.counter or 0
        # The watchdog says when it has timed out, which no entry does. It does not cover NCCL's set-up.
        is_setting_up = operations and operations[-1].in_set_up and not operations[-1].finished
        if not (known.has_failed or is_setting_up):
            group.timeout = math.inf
        return group


def sequence_number(backend: Any) -> int | None:
    try:
        return int(backend._get_sequence_number_for_group())
    except RuntimeError:  # a backend that keeps no count
        return None


def backends_of(group: Any) -> list[Any]:
    """Return the group's backends, without TORCH_DISTRIBUTED_DEBUG=DETAIL's wrapper. A Python group has none."""
    wrapped = (group._get_backend(device) for device in group._device_types)
    backends = (getattr(backend, "wrapped_pg", backend) for backend in wrapped)
    return list({type(backend): backend for backend in backends}.values())


def adapter_for(backend: Any, group: Any, group_name: str) -> Adapter | None:
    class_name = type(backend).__name__
    if class_name == "ProcessGroupGloo":
        c10d = sys.modules["torch.distributed.distributed_c10d"]
        has_hook = group in getattr(c10d._world, "pg_flight_recorder_hooks", ())
        return Gloo(Recorder("_dump_fr_trace"), is_hooked=has_hook and "gloo" not in c10d._FR_SELF_RECORDING_BACKENDS)
    if not class_name.startswith("ProcessGroupNCCL"):
        return None
    nccl2 = Nccl2(Recorder("_dump_fr_trace", backend.name()))
    is_legacy = backend.name() == "nccl" and not nccl2.is_recorded(group_name)
    return LegacyNccl(Recorder("_dump_nccl_trace")) if is_legacy else nccl2
