"""The adapter for torch.distributed's private record of its groups."""

import inspect
import math
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from ..observations import Call, Evidence, Frame
from . import recorder, store_client
from .cuda import Cuda
from .entries import Host, Registered, summarise
from .link import Link

_GLOO_CLEAN_UP = 0.05


class Groups:
    def __init__(
        self, link: Link, cuda: Cuda, wake: Callable[[int], None], on_handled: Callable[[BaseException | None], None]
    ) -> None:
        """`on_handled` hears when collectives begin, or cease, to be called while an exception is being handled."""
        self._link, self._cuda, self._wake, self._on_handled = link, cuda, wake, on_handled
        self._last_handled = id(None)
        self._c10d: Any = None
        self.forget()
        link.on_import("torch.distributed.distributed_c10d", self._watch_groups)
        link.on_import("torch.distributed.rendezvous", lambda module: store_client.steer(link, self._joining, module))
        link.on_import("torch.cuda.graphs", self._watch_captures)

    def forget(self) -> None:
        self.world = 0
        self._generation = 0
        self._began_ns = 0  # when the default group was made
        self._registered: dict[str, Registered] = {}
        self._before_capture: dict[str, int | None] = {}
        self._has_left = self._may_have_stale_entries = False
        self._added_timeout = 0.0
        self._lock = threading.RLock()

    def _joining(self, rank: int, world: int) -> None:
        self._wake(rank)
        self.world = world if rank == self._link.rank else 0
        self._link.send("joining", world=world)

    def _watch_groups(self, c10d: Any) -> None:
        signature = inspect.signature(c10d._new_process_group_helper)

        def creating(*args: Any, **kwargs: Any) -> None:
            given = signature.bind(*args, **kwargs).arguments
            if not given["global_ranks_in_group"]:
                self._begin_default_group(given["group_rank"], given["group_size"])

        self._c10d = c10d
        self._link.wrap(c10d, "_new_process_group_helper", before=creating)
        self._link.wrap(c10d, "destroy_process_group", before=self._destroying, after=self.let_gloo_finish)
        # Most collectives call this, and unlike them it can be wrapped without torch.compile minding.
        self._link.wrap(c10d, "_check_single_tensor", before=self._entering_collective)
        if hasattr(c10d, "_add_ephemeral_timeout_for_all_pgs"):
            self._link.wrap(c10d, "_add_ephemeral_timeout_for_all_pgs", before=self._extending_timeouts)
        if recorder.torch_version() < (2, 7):
            self._link.wrap(c10d.ProcessGroup, "_start_coalescing", before=self._batching)

    def _begin_default_group(self, rank: int, world: int) -> None:
        """Names and numbers start again."""
        recorder.turn_on()
        self._joining(rank, world)
        with self._lock:
            self._registered, self._began_ns, self._has_left = {}, time.time_ns(), False
            self._generation += self.world > 1  # a group of one is a rank's own affair

    def _destroying(self, group: Any = None) -> None:
        self._register()
        self._may_have_stale_entries = True
        self._has_left |= group is None or group is self._c10d.GroupMember.WORLD

    def _extending_timeouts(self, timeout: timedelta) -> None:
        self._added_timeout += timeout.total_seconds()

    def _batching(self, group: Any, *_: Any, **__: Any) -> None:
        """Old torch counts a batch of sends as a collective, on its participants only."""
        name = self._c10d._world.pg_names.get(group)
        if name not in self._registered:
            self._register()
        if name in self._registered:
            self._registered[name].comparable = False

    def _watch_captures(self, graphs: Any) -> None:
        """A captured collective takes a number once, however often it is replayed. Ranks may capture unequally."""

        def begin(*_: Any, **__: Any) -> None:
            self._register()
            self._before_capture = {name: known.counter for name, known in self._registered.items()}
            self._may_have_stale_entries = True

        def end(*_: Any, **__: Any) -> None:
            self._register()
            for name, known in self._registered.items():
                known.comparable &= known.counter == self._before_capture.get(name)

        self._link.wrap(graphs.CUDAGraph, "capture_begin", before=begin)
        self._link.wrap(graphs.CUDAGraph, "capture_end", before=end)

    def _entering_collective(self, *_: Any, **__: Any) -> None:
        error = sys.exc_info()[1]
        if id(error) != self._last_handled and threading.current_thread() is threading.main_thread():
            self._last_handled = id(error)
            self._on_handled(error)

    def let_gloo_finish(self, *_: Any, **__: Any) -> None:
        """gloo's threads need the GIL to let go of the last collective. If the group is freed first, torch joins
        them while holding the GIL, and a job that has done all its work hangs for ever."""
        if self._began_ns:
            time.sleep(_GLOO_CLEAN_UP)

    def _register(self) -> None:
        """From torch's own list, which has the groups of `split_group` and of device meshes too."""
        if not self._began_ns:
            return
        with self._lock:
            world, present, moved = self._c10d._world, set(), set()
            for group, ranks in list(world.pg_group_ranks.items()):
                if group not in world.pg_names:  # a placeholder for a group that this rank is not in
                    continue
                name = str(world.pg_names[group])
                present.add(name)
                if name not in self._registered or self._registered[name].is_closed:
                    self._registered[name] = Registered(sorted(ranks, key=ranks.get))
                known, nccl = self._registered[name], _nccl_backend(group)
                if nccl and (counter := nccl._get_sequence_number_for_group()) != known.counter:
                    known.counter, known.timeout = counter, nccl.options._timeout.total_seconds()
                    moved.add(name)
            for name, known in self._registered.items():
                known.is_closed = name not in present
                known.moved_last = name in moved if moved else known.moved_last

    def counters(self) -> tuple[int, bool]:
        """A number that moves with every collective, send and receive, and whether a collective is unfinished."""
        if not self._began_ns:
            return 0, False
        self._register()
        total = 0
        for group in list(self._c10d._world.pg_map):
            try:
                total += group._get_sequence_number_for_group()
            except RuntimeError:  # a backend that keeps no count
                continue
        statuses = recorder.statuses()
        return total + sum(map(sum, statuses)), any(entered > finished for entered, finished in statuses)

    def add_to(self, evidence: Evidence, backward_site: list[Frame]) -> None:
        evidence.world, evidence.generation, evidence.has_left = self.world, self._generation, self._has_left
        # Reading NCCL's entries queries CUDA events, which would break a graph capture.
        with self._cuda.no_capture() as allowed:
            if not (allowed and self.world and self._began_ns):
                return
            self._register()
            is_safe = recorder.keeps_events() or not (self._may_have_stale_entries or recorder.waits_on_host())
            nccl = recorder.nccl_entries() if is_safe else []
        entries = [entry for entry in nccl + recorder.other_entries() if entry["time_created_ns"] >= self._began_ns]
        host = Host(self.world, _may_be_starting_one(evidence.call), recorder.waits_on_host(), backward_site)
        evidence.groups = summarise(entries, dict(self._registered), host)
        evidence.counts_transfers = is_safe and (not nccl or nccl[0]["record_id"] == 0)
        for group in evidence.groups:
            group.name = f"{self._generation}.{group.name}"
            group.timeout += self._added_timeout if recorder.enforces_timeouts() else math.inf


def _may_be_starting_one(call: Call | None) -> bool:
    return call is not None and call.kind in ("collective", "p2p", "inside")


def _nccl_backend(group: Any) -> Any:
    devices = [device for device in group._device_types if device.type == "cuda"]
    backend = group._get_backend(devices[0]) if devices else None
    return backend if type(backend).__name__ == "ProcessGroupNCCL" else None
