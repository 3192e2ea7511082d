"""The adapter for torch.distributed's private record of its groups."""

import inspect
import math
import os
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from time import sleep, time_ns
from typing import Any

from ..protocol.frames import Frame
from ..protocol.history import History
from ..protocol.observations import Call, Evidence, NewGroup
from ..protocol.probe import Joining
from . import recorder, stacks
from .connection import Connection
from .cuda import Cuda
from .entries import Host, Registered, summarise
from .history import CallLog

_GLOO_CLEAN_UP = 0.05
_MOST_NEW_GROUPS = 8


class Groups:
    def __init__(
        self,
        connection: Connection,
        cuda: Cuda,
        log: CallLog,
        wake: Callable[[int], None],
        on_handled: Callable[[BaseException | None], None],
    ) -> None:
        """`on_handled` hears when collectives begin, or cease, to be called while an exception is being handled."""
        self._connection, self._cuda, self._wake, self._on_handled = connection, cuda, wake, on_handled
        self._log, self._last_handled = log, id(None)
        self.forget()

    def forget(self) -> None:
        self.world = 0
        self._generation = 0
        self._store = ""
        self._began_ns = 0  # when the default group was made
        self._registered: dict[str, Registered] = {}
        self._foreign: set[str] = set()  # names
        self._new_groups: list[NewGroup] = []
        self._before_capture: dict[str, int | None] = {}
        self._has_left = self._may_have_stale_entries = self._has_gloo = False
        self._added_timeout, self._joining_timeout = 0.0, math.inf
        self._lock = threading.RLock()

    @property
    def _c10d(self) -> Any:
        return sys.modules.get("torch.distributed.distributed_c10d")

    def joining(self, rank: int, world: int, timeout: object = None) -> None:
        if self._c10d.is_initialized():  # so this is a meeting with outsiders, such as an inference server
            return
        self._wake(rank)
        self._joining_timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else math.inf
        self.world, self._connection.world = world if rank == self._connection.rank else 0, world
        self._connection.send(Joining(world))

    def creating(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(self._c10d._new_process_group_helper).bind(*args, **kwargs).arguments
        if given["global_ranks_in_group"]:
            return
        if self._c10d.is_initialized():
            self._foreign.add(str(given["group_name"]))
            return
        recorder.turn_on()
        self.joining(given["group_rank"], given["group_size"], given.get("timeout"))
        with self._lock:  # names and numbers start again
            self._registered, self._foreign, self._began_ns, self._has_left = {}, set(), time_ns(), False
            self._store, self._new_groups = _place_of(given["store"]), []
            self._generation += self.world > 1  # a group of one is a rank's own affair

    def subgroup_asked_for(
        self, ranks: Any = None, *_: Any, use_local_synchronization: bool = False, **__: Any
    ) -> None:
        if not use_local_synchronization and (ranks is None or type(ranks) in (list, tuple, range)):
            number = self._new_groups[-1].number + 1 if self._new_groups else 0
            members = sorted(map(int, ranks)) if ranks is not None and len(ranks) < self.world else []
            call = NewGroup(number, members, [frame for frame in stacks.here() if frame.user][-2:])
            self._new_groups = [*self._new_groups, call][-_MOST_NEW_GROUPS:]

    def destroying(self, group: Any = None) -> None:
        self._register()
        self._may_have_stale_entries = True
        self._has_left |= group is None or group is self._c10d.GroupMember.WORLD

    def extending_timeouts(self, timeout: timedelta) -> None:
        self._added_timeout += timeout.total_seconds()

    def batching(self, group: Any, *_: Any, **__: Any) -> None:
        """Old torch counts a batch of sends as a collective, on its participants only."""
        name = self._c10d._world.pg_names.get(group)
        if name not in self._registered:
            self._register()
        if name in self._registered:
            self._registered[name].comparable = False

    def capture_begins(self) -> None:
        self._register()
        self._before_capture = {name: known.counter for name, known in self._registered.items()}
        self._may_have_stale_entries = True

    def capture_ends(self, *_: Any, **__: Any) -> None:
        """A captured collective takes a number once, however often it is replayed. Ranks may capture unequally."""
        self._register()
        for name, known in self._registered.items():
            known.comparable &= known.counter == self._before_capture.get(name)

    def entering_collective(self, _: Any = None, param_name: str = "tensor") -> None:
        """Most collectives call the hooked function, which unlike them can be wrapped without a graph break."""
        if param_name == "tensor":  # so not one of FSDP's many
            self._log.collective_begins()
        error = sys.exc_info()[1]
        if id(error) != self._last_handled and threading.current_thread() is threading.main_thread():
            self._last_handled = id(error)
            self._on_handled(error)

    def let_gloo_finish(self, *_: Any, **__: Any) -> None:
        """gloo's threads need the GIL to let go of the last collective. If the group is freed first, torch joins
        them while holding the GIL, and a job that has done all its work hangs for ever."""
        self._register()
        if self._has_gloo:
            sleep(_GLOO_CLEAN_UP)

    def _register(self) -> None:
        """From torch's own list, which has the groups of `split_group` and of device meshes too."""
        if not self._began_ns:
            return
        with self._lock:
            world, present, moved = self._c10d._world, set(), {}
            for group, ranks in list(world.pg_group_ranks.items()):
                if group not in world.pg_names:  # a placeholder for a group that this rank is not in
                    continue
                name = str(world.pg_names[group])
                present.add(name)
                if name not in self._registered or self._registered[name].is_closed:
                    self._registered[name] = self._describe(group, name, ranks)
                known, nccl = self._registered[name], _backend(group, "ProcessGroupNCCL")
                if nccl and (counter := nccl._get_sequence_number_for_group()) != known.counter:
                    moved[name] = counter - (known.counter or 0)
                    known.counter, known.timeout = counter, nccl.options._timeout.total_seconds()
            are_all_recorded = len(moved) <= 1 or sum(moved.values()) < recorder.size()
            for name, known in self._registered.items():
                known.is_closed = name not in present
                known.moved_last = name in moved and are_all_recorded if moved else known.moved_last

    def _describe(self, group: Any, name: str, ranks: dict[int, int]) -> Registered:
        known = Registered(sorted(ranks, key=ranks.__getitem__), is_foreign=name in self._foreign)
        if gloo := _backend(group, "ProcessGroupGloo"):
            known.timeout, known.has_gloo, self._has_gloo = gloo.options._timeout.total_seconds(), True, True
        return known

    def shortest_timeout(self) -> float:
        self._register()
        return (
            min((known.timeout for known in self._registered.values()), default=math.inf)
            if self.world > 1
            else math.inf
        )

    def counter(self) -> int:
        """A number that moves with every collective, send and receive."""
        if not hasattr(self._c10d, "_world"):
            return 0
        self._register()
        total = 0
        for group in list(self._c10d._world.pg_map):
            try:
                total += group._get_sequence_number_for_group()
            except RuntimeError:  # a backend that keeps no count
                continue
        statuses = recorder.statuses() if self._began_ns else []
        return total + sum(map(sum, statuses))

    def nccl_statuses(self) -> list[tuple[int, int]]:
        """Of the groups whose latest call was a collective. A receive may be pending while the GPU works."""
        if not self._began_ns or recorder.waits_on_host():
            return []
        backends = (_backend(group, "ProcessGroupNCCL") for group in list(self._c10d._world.pg_map))
        latest = {nccl._get_sequence_number_for_group() for nccl in backends if nccl}
        return [(entered, finished) for entered, finished in recorder.statuses(only_nccl=True) if entered in latest]

    def add_to(
        self, evidence: Evidence, backward_site: list[Frame], *, all_frames: bool = False
    ) -> list[recorder.Entry]:
        """Returns the entries that it has read."""
        evidence.world, evidence.generation, evidence.has_left = self.world, self._generation, self._has_left
        evidence.store, evidence.new_groups = self._store, self._new_groups
        if evidence.call and evidence.call.kind == "joining":
            evidence.shortest_timeout = self._joining_timeout
        if self._foreign and evidence.call:  # its number may be one in such a group
            evidence.call.peer = None
        # Reading NCCL's entries queries CUDA events, which would break a graph capture.
        with self._cuda.no_capture() as allowed:
            if not (allowed and self.world and self._began_ns):
                return []
            self._register()
            is_safe = recorder.keeps_events() or not (self._may_have_stale_entries or recorder.waits_on_host())
            nccl = recorder.nccl_entries(all_frames=all_frames) if is_safe else []
        others = recorder.other_entries(all_frames=all_frames)
        entries = [entry for entry in nccl + others if entry["time_created_ns"] >= self._began_ns]
        host = Host(self.world, _may_be_starting_one(evidence.call), recorder.waits_on_host(), backward_site)
        evidence.groups = summarise(entries, dict(self._registered), host)
        open_groups = [known for known in list(self._registered.values()) if not known.is_closed]
        catchable = [known.timeout for known in open_groups if known.has_gloo or recorder.survives_timeouts()]
        evidence.shortest_timeout = min([evidence.shortest_timeout, *catchable])
        evidence.counts_transfers = is_safe and (not nccl or nccl[0]["record_id"] == 0)
        for group in evidence.groups:
            group.name = f"{self._generation}.{group.name}"
            group.timeout += self._added_timeout if recorder.enforces_timeouts() else math.inf
        return entries

    def history(self, evidence: Evidence, entries: list[recorder.Entry]) -> History:
        return self._log.history(entries, evidence.groups, self._generation)


def _may_be_starting_one(call: Call | None) -> bool:
    return call is not None and call.kind in ("collective", "p2p", "inside")


def _backend(group: Any, class_name: str) -> Any:
    backends = (group._get_backend(device) for device in group._device_types)
    return next((backend for backend in backends if type(backend).__name__ == class_name), None)


def _place_of(store: Any) -> str:
    """What all who meet at this store agree on, however they spell its host or folder."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "port", "")) or os.path.basename(getattr(store, "path", ""))
