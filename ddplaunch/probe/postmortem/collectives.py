"""Decides when the flight recorders' entries are read, and turns them into evidence.

Reading holds the GIL for up to seconds, so in a job that may be healthy it is done only for a rank that seems to wait,
once for each wait, and within a budget.
"""

import itertools
import math
from dataclasses import dataclass, field, replace
from time import monotonic, thread_time
from typing import Literal

from ...protocol.frames import Frame
from ...protocol.observations import STILL, Evidence, Group
from ...protocol.probe import Unprovable
from ..tensors.gate import Gate
from ..torch_api import recorder
from ..torch_api.backends import Dump, number_apart
from ..torch_api.entries import Host, RecordedOperation
from ..torch_api.groups import Groups, Tracked, statuses_of
from ..torch_api.recorder import GroupStatus, Recorder

# Why evidence is wanted: a rank is quiet; the job is in trouble; the script has ended; the job is lost.
Occasion = Literal["stall", "trouble", "exit", "history"]
Statuses = dict[Recorder, dict[int, GroupStatus] | None]

_SHARE_OF_TIME = 0.01
_SAVED_UP = 300.0  # seconds whose share may be spent at once, so that the first stalls of a job are read without delay


class Budget:
    """Keeps the time spent on reading to a small share of the time that passes."""

    def __init__(self) -> None:
        self._paid_until = -math.inf

    def allows(self, now: float) -> bool:
        return now >= self._paid_until

    def spend(self, seconds: float, now: float) -> None:
        self._paid_until = max(self._paid_until, now - _SAVED_UP) + seconds / _SHARE_OF_TIME


@dataclass
class RecorderReading:
    groups: list[Group] = field(default_factory=list)
    operations: list[list[RecordedOperation]] = field(default_factory=list)  # one list for each group
    has_all_transfers: bool = False


class Collectives:
    """Reads the flight recorders, and caches the last reading. Callers hold the probe thread's `inspection_lock`."""

    def __init__(self, groups: Groups, gate: Gate) -> None:
        self._groups, self._gate = groups, gate
        self._budget = Budget()
        self._last = RecorderReading()
        self._last_state: object = None

    def add_to(
        self, evidence: Evidence, occasion: Occasion, backward_site: list[Frame], still_since: float
    ) -> RecorderReading:
        """`still_since` is when the main thread came to the instruction that it is at."""
        self._groups.describe(evidence)
        if not (self._groups.world and self._groups.began_ns):
            return RecorderReading()
        tracked = self._groups.refresh()
        statuses = statuses_of(tracked)
        if occasion == "stall" and not _may_be_waiting(evidence, statuses):
            evidence.recorder = "not_needed"
            return RecorderReading()
        is_in_call = evidence.call is not None and evidence.call.kind in ("collective", "p2p", "inside")
        host = replace(self._groups.host(), is_in_call=is_in_call, backward_site=backward_site)
        state = statuses, [replace(backend.known) for backend in tracked], still_since
        reading = self._last if occasion in ("stall", "trouble") and state == self._last_state else None
        reading = reading or self._read_if_harmless(tracked, statuses, host, occasion)
        if reading is None:
            evidence.recorder = "put_off"
            return RecorderReading()
        if occasion in ("stall", "trouble"):
            self._last, self._last_state = replace(reading, operations=[]), state
        evidence.groups = reading.groups
        evidence.counts_transfers = reading.has_all_transfers and not self._groups.has_captured_calls
        return reading

    def _read_if_harmless(
        self, tracked: list[Tracked], statuses: Statuses, host: Host, occasion: Occasion
    ) -> RecorderReading | None:
        if occasion == "stall" and not self._budget.allows(monotonic()):
            return None
        with_events = [backend for backend in tracked if backend.is_recorded and backend.adapter.queries_events]
        may_be_stale = self._groups.has_destroyed_one or host.captured_until_ns or host.waits_on_host
        if with_events and may_be_stale and not recorder.keeps_events():
            if open_ones := [backend.known for backend in with_events if not backend.known.is_closed]:
                self._groups.tell_unprovable(Unprovable("stale_events", "nccl"), open_ones[0])
            unsafe = with_events[0].adapter.recorder
            statuses = {source: status for source, status in statuses.items() if source != unsafe}
        elif with_events and self._groups.has_captured_calls and occasion in ("stall", "exit"):
            return None  # CUDA refuses to query a captured event, and torch would log an error for each
        with self._gate.no_capture() as allowed:  # the query of any event would spoil a capture
            if not allowed:
                return None
            began = thread_time()
            reading = self._read(tracked, statuses, host, occasion)
            self._budget.spend(thread_time() - began, monotonic())
            return reading

    def _read(self, tracked: list[Tracked], statuses: Statuses, host: Host, occasion: Occasion) -> RecorderReading:
        dumps = {
            source: Dump(source.entries(with_frames=occasion == "history"), by_group, self._groups.began_ns)
            for source, by_group in statuses.items()
        }
        hooked = [backend for backend in tracked if backend.adapter.is_hooked and backend.adapter.recorder in dumps]
        for first, second in itertools.pairwise(hooked):
            name, both = first.known.name, (dumps[first.adapter.recorder], dumps[second.adapter.recorder])
            if name == second.known.name and not number_apart(name, *both):
                first.known.comparable = second.known.comparable = False
                self._groups.tell_unprovable(Unprovable("two_backends", "nccl"), first.known)
        reading = RecorderReading(has_all_transfers=True)
        frames: dict[Recorder, dict[int, list[recorder.Entry]]] = {}
        for backend in tracked:
            known, adapter, source = backend.known, backend.adapter, backend.adapter.recorder
            dump = dumps.get(source) or Dump([], None)
            operations = adapter.operations(dump, known, host)
            if adapter.kind == "gloo" and not operations:
                continue
            if adapter.kind == "nccl":
                reading.has_all_transfers &= source in dumps and dump.has_lost_none
                unfinished = [operation for operation in operations if not operation.finished]
                if unfinished and occasion in ("stall", "trouble") and not known.is_closed:
                    if source not in frames:
                        frames[source] = source.frames_of_unfinished()
                    for operation in unfinished:
                        operation.frames = frames[source].get(operation.record_id)
            group = adapter.group(operations, dump, known, host)
            group.name = f"{self._groups.generation}.{group.name}"
            group.comparable &= source in dumps
            group.timeout += self._groups.added_timeout if recorder.enforces_timeouts() else math.inf
            reading.groups.append(group)
            reading.operations.append(operations)
        return reading


def _may_be_waiting(evidence: Evidence, statuses: Statuses) -> bool:
    if evidence.still < STILL:
        return False
    has_unfinished = any(
        by_group is None or any(status.queued != status.finished for status in by_group.values())
        for by_group in statuses.values()
    )
    return has_unfinished or evidence.call is not None or evidence.has_left
