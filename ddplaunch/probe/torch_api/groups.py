"""Keeps track of the script's process groups, from torch.distributed's private record of them and from our hooks."""

import math
import opcode
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from time import sleep, time_ns
from typing import Any

from ...protocol.observations import Evidence, NewGroup
from ...protocol.probe import Joining, Unprovable
from .. import stacks
from ..connection import Connection
from ..history import CallLog
from . import recorder
from .backends import Adapter, adapter_for, backends_of, sequence_number
from .entries import Host, Registered
from .recorder import GroupStatus, Recorder

_GLOO_CLEAN_UP = 0.05
_MOST_NEW_GROUPS = 8


@dataclass
class Tracked:
    """One backend of one group."""

    known: Registered
    adapter: Adapter
    is_recorded: bool


class Groups:
    """The script's process groups. Hooks enter on the script's threads, and the probe's thread calls `refresh` too."""

    def __init__(self, connection: Connection, log: CallLog, wake: Callable[[int], None]) -> None:
        self._connection, self._log, self._wake = connection, log, wake
        self.world = self.generation = 0
        self.began_ns = 0  # when the default group was made
        self.added_timeout = 0.0
        self.has_destroyed_one = False
        self._store = ""
        self._by_name: dict[str, dict[type, Tracked]] = {}  # by the group's name, then by the backend's class
        self._foreign: set[str] = set()  # the names of groups whose other members are outside this job
        self._new_groups: list[NewGroup] = []
        self._counters_before_capture: dict[str, int | None] = {}
        self._captured_until_ns = 0
        self._has_left = self._has_gloo = False
        self._joining_timeout = math.inf
        self._told: set[str] = set()
        self._lock = threading.RLock()

    @property
    def _c10d(self) -> Any:
        return sys.modules.get("torch.distributed.distributed_c10d")

    @property
    def has_captured_calls(self) -> bool:
        return self._log.has_captured_calls

    # ---- Hooks

    def joining(self, rank: int, world: int, timeout: object = None) -> None:
        if self._c10d.is_initialized():  # so this is a meeting with outsiders, such as an inference server
            return
        self._wake(rank)
        self._joining_timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else math.inf
        self.world, self._connection.world = world if rank == self._connection.rank else 0, world
        self._connection.send(Joining(world))

    def creating(
        self,
        group_size: int,
        group_rank: int,
        global_ranks_in_group: Any,
        backend: Any,
        store: Any,
        group_name: Any,
        *_: Any,
        timeout: object = None,
        **__: Any,
    ) -> None:
        if global_ranks_in_group:
            return
        if self._c10d.is_initialized():
            self._foreign.add(str(group_name))
            return
        recorder.turn_on()
        self.joining(group_rank, group_size, timeout)
        with self._lock:  # names and numbers start again
            self._by_name, self._foreign, self.began_ns, self._has_left = {}, set(), time_ns(), False
            self._store, self._new_groups = _place_of(store), []
            self.generation += self.world > 1  # a group of one is a rank's own affair

    def subgroup_asked_for(
        self, ranks: Any = None, *_: Any, use_local_synchronization: bool = False, **__: Any
    ) -> None:
        if not use_local_synchronization and (ranks is None or type(ranks) in (list, tuple, range)):
            number = self._new_groups[-1].number + 1 if self._new_groups else 0
            members = sorted(map(int, ranks)) if ranks is not None and len(ranks) < self.world else []
            call = NewGroup(number, members, [frame for frame in stacks.here() if frame.user][-2:])
            self._new_groups = [*self._new_groups, call][-_MOST_NEW_GROUPS:]

    def destroying(self, group: Any = None) -> None:
        self.refresh()
        self.has_destroyed_one = True
        self._has_left |= group is None or group is self._c10d.GroupMember.WORLD

    def extending_timeouts(self, timeout: timedelta) -> None:
        self.added_timeout += timeout.total_seconds()

    def batching(self, group: Any, *_: Any, **__: Any) -> None:
        for backend in self._tracked_of(group):
            backend.known.has_batches = True
            # Older torch counts a batch of sends as a collective, on its participants only.
            backend.known.comparable &= recorder.torch_version() >= (2, 7)

    def simulating(self, group: Any = None, *_: Any, **__: Any) -> None:
        """A collective that is only simulated takes a number, and ranks need not simulate the same ones."""
        for backend in self._tracked_of(group or self._c10d.GroupMember.WORLD):
            if backend.adapter.kind == "nccl":
                backend.known.comparable = False
                self.tell_unprovable(Unprovable("simulated", "nccl"), backend.known)

    def call_logged(self, *_: Any, **__: Any) -> None:
        """torch logs each call of torch.distributed that raises. One that its Python has refused took no number."""
        raised_at = sys.exc_info()[2]
        if raised_at is None or not raised_at.tb_frame.f_code.co_filename.endswith("c10d_logger.py"):
            return  # torch 2.4 also logs calls that succeed
        while raised_at.tb_next:
            raised_at = raised_at.tb_next
        frame = raised_at.tb_frame
        is_native = frame.f_code.co_code[raised_at.tb_lasti] != opcode.opmap["RAISE_VARARGS"]
        if is_native and frame.f_code.co_filename.endswith("distributed_c10d.py"):
            for backend in self._tracked_of(stacks.variables_of(frame).get("group") or self._c10d.GroupMember.WORLD):
                backend.known.failed_calls += 1
                backend.known.failed_at_ns = time_ns()

    def capture_begins(self) -> None:
        self._counters_before_capture = {backend.known.name: backend.known.counter for backend in self._on_nccl()}

    def capture_ends(self) -> None:
        """A replay leaves no record. One rank may replay what another runs eagerly, so their numbers drift apart."""
        self._captured_until_ns = time_ns()
        for backend in self._on_nccl():
            known = backend.known
            if known.counter is None or known.counter != self._counters_before_capture.get(known.name):
                known.comparable, self._log.has_captured_calls = False, True
            if self._log.has_captured_calls:
                self.tell_unprovable(Unprovable("captured", "nccl"), known)

    def let_gloo_finish(self, *_: Any, **__: Any) -> None:
        """gloo's threads need the GIL to let go of the last collective. If the group is freed first, torch joins
        them while holding the GIL, and a job that has done all its work hangs for ever."""
        self.refresh()
        if self._has_gloo:
            sleep(_GLOO_CLEAN_UP)

    # ---- The groups

    def refresh(self) -> list[Tracked]:
        """Update all groups from torch's own list, which has those of `split_group` and of device meshes too."""
        if not self.began_ns:
            return []
        with self._lock:
            world, present = self._c10d._world, set()
            before = {id(backend): backend.known.counter for backend in self._tracked()}
            for group, ranks in list(world.pg_group_ranks.items()):
                if (name := world.pg_names.get(group)) is not None:  # it has no name if this rank is not in it
                    present.add(str(name))
                    self._refresh_group(group, str(name), ranks)
            tracked = self._tracked()
            moves = [(backend.known.counter or 0) - (before.get(id(backend)) or 0) for backend in tracked]
            are_all_recorded = sum(map(bool, moves)) <= 1 or sum(moves) < recorder.size()
            for backend, move in zip(tracked, moves, strict=True):
                backend.known.is_closed = backend.known.name not in present
                if any(moves):
                    backend.known.moved_last = bool(move) and are_all_recorded
            return tracked

    def _refresh_group(self, group: Any, name: str, ranks: dict[int, int]) -> None:
        backends = backends_of(group)
        if name not in self._by_name or any(entry.known.is_closed for entry in self._by_name[name].values()):
            self._by_name[name] = self._track(group, name, sorted(ranks, key=ranks.__getitem__), backends)
        for backend in backends:
            if entry := self._by_name[name].get(type(backend)):
                entry.adapter.refresh(entry.known, backend)

    def _track(self, group: Any, name: str, ranks: list[int], backends: list[Any]) -> dict[type, Tracked]:
        tracked = {}
        for backend in backends or [group]:
            known = Registered(name, ranks, is_foreign=name in self._foreign)
            adapter = adapter_for(backend, group, name)
            is_recorded = adapter is not None and adapter.is_recorded(name)
            if adapter:
                tracked[type(backend)] = Tracked(known, adapter, is_recorded)
                known.comparable = is_recorded
                self._has_gloo |= adapter.kind == "gloo"
            if adapter and adapter.queries_events and recorder.waits_on_host():
                self.tell_unprovable(Unprovable("blocking", "nccl"), known)
            if not is_recorded and "Fake" not in type(backend).__name__:  # a fake one only pretends
                shown = backend.name() if backends else type(group).__name__
                is_off = adapter is not None and not recorder.size()
                self.tell_unprovable(Unprovable("recorder_off" if is_off else "backend", shown), known)
        return tracked

    def _tracked(self) -> list[Tracked]:
        return [backend for backends in self._by_name.values() for backend in backends.values()]

    def _tracked_of(self, group: Any) -> list[Tracked]:
        name = self._c10d._world.pg_names.get(group)
        if name not in self._by_name:
            self.refresh()
        return list(self._by_name.get(name, {}).values())

    def _on_nccl(self) -> list[Tracked]:
        return [backend for backend in self.refresh() if backend.adapter.kind == "nccl" and not backend.known.is_closed]

    def tell_unprovable(self, what: Unprovable, known: Registered) -> None:
        if what.key not in self._told and self.world > 1 and len(known.ranks) > 1 and not known.is_foreign:
            self._told.add(what.key)
            self._connection.send(what)

    # ---- What can be had without reading a recorder's entries

    def shortest_timeout(self) -> float:
        timeouts = [backend.known.timeout for backend in self.refresh()]
        return min(timeouts, default=math.inf) if self.world > 1 else math.inf

    def begun(self) -> int:
        """The collectives of all living groups, by their backends' own count."""
        return sum(sequence_number(group) or 0 for group in list(self._c10d._world.pg_map))

    def counter(self) -> int:
        """A number that moves with every collective, send and receive."""
        if not hasattr(self._c10d, "_world"):
            return 0
        begun = self.begun()
        statuses = statuses_of(self.refresh()).values()
        return begun + sum(sum(status) for by_group in statuses for status in (by_group or {}).values())

    def describe(self, evidence: Evidence) -> None:
        evidence.world, evidence.generation, evidence.has_left = self.world, self.generation, self._has_left
        evidence.store, evidence.new_groups = self._store, self._new_groups
        groups = [backend.known for backend in self.refresh() if not backend.known.is_closed] if self.world else []
        timeouts = [known.timeout for known in groups if known.survives_timeouts]
        if evidence.call and evidence.call.kind == "joining":
            timeouts.append(self._joining_timeout)
        evidence.shortest_timeout = min([evidence.shortest_timeout, *timeouts])
        if self._foreign and evidence.call:  # the peer's number may be a rank in a foreign group
            evidence.call.peer = None

    def host(self) -> Host:
        waits_on_host = recorder.waits_on_host()
        return Host(self.world, time_ns(), waits_on_host=waits_on_host, captured_until_ns=self._captured_until_ns)


def statuses_of(tracked: list[Tracked]) -> dict[Recorder, dict[int, GroupStatus] | None]:
    """The statuses in each recorder that these groups use."""
    recorders = dict.fromkeys(backend.adapter.recorder for backend in tracked if backend.is_recorded)
    return {source: source.statuses() for source in recorders}


def _place_of(store: Any) -> str:
    """Return the store's port or file name, on which all ranks agree however they spell its host or folder."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "port", "")) or os.path.basename(getattr(store, "path", ""))
