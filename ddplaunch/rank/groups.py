"""The adapter for torch.distributed's private record of its groups."""

import inspect
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from ..observations import Group
from . import recorder, store_client
from .cuda import Cuda
from .link import Link
from .recorder import Created

_GLOO_CLEAN_UP = 0.05


class Groups:
    def __init__(
        self, link: Link, cuda: Cuda, wake: Callable[[int], None], on_handled: Callable[[BaseException | None], None]
    ) -> None:
        """`on_handled` hears when collectives begin, or cease, to be called while an exception is being handled."""
        self._link, self._cuda, self._wake, self._on_handled = link, cuda, wake, on_handled
        self._last_handled = id(None)
        self._created: dict[str, Created] = {}
        self._cached: tuple[object, list[Group]] = (None, [])
        self._c10d: Any = None
        self.world = 0
        link.on_import("torch.distributed.distributed_c10d", self._watch_groups)
        link.on_import("torch.distributed.rendezvous", lambda module: store_client.steer(link, self._joining, module))

    def forget(self) -> None:
        self._created, self._cached, self.world = {}, (None, []), 0

    def _joining(self, rank: int, world: int) -> None:
        self._wake(rank)
        self.world = world if rank == self._link.rank else 0
        self._link.send("joining", world=world)

    def _watch_groups(self, c10d: Any) -> None:
        signature = inspect.signature(c10d._new_process_group_helper)

        def creating(*args: Any, **kwargs: Any) -> None:
            given = signature.bind(*args, **kwargs).arguments
            members = list(given["global_ranks_in_group"])
            if not members:
                self._created = {}  # a new default group: names and numbers start again
                self._joining(given["group_rank"], given["group_size"])
            whole = len(members) == self.world
            self._created[str(given["group_name"])] = Created([] if whole else sorted(members), time.time_ns())

        self._c10d = c10d
        self._link.wrap(c10d, "_new_process_group_helper", before=creating)
        self._link.wrap(c10d, "destroy_process_group", after=self.let_gloo_finish)
        # Most collectives call this, and unlike them it can be wrapped without torch.compile minding.
        self._link.wrap(c10d, "_check_single_tensor", before=self._entering_collective)

    def _entering_collective(self, *_: Any, **__: Any) -> None:
        error = sys.exc_info()[1]
        if id(error) != self._last_handled and threading.current_thread() is threading.main_thread():
            self._last_handled = id(error)
            self._on_handled(error)

    def let_gloo_finish(self, *_: Any, **__: Any) -> None:
        """gloo's threads need the GIL to let go of the last collective. If the group is freed first, torch joins
        them while holding the GIL, and a job that has done all its work hangs for ever."""
        if self._created:
            time.sleep(_GLOO_CLEAN_UP)

    def counters(self) -> tuple[int, bool]:
        """A number that moves with every collective, send and receive, and whether a collective is unfinished."""
        if not self._created:
            return 0, False
        total = 0
        for group in list(self._c10d._world.pg_map):
            try:
                total += group._get_sequence_number_for_group()
            except RuntimeError:  # a backend that keeps no count
                continue
        statuses = recorder.statuses()
        return total + sum(map(sum, statuses)), any(entered > finished for entered, finished in statuses)

    def snapshot(self) -> list[Group]:
        if not self.world or not recorder.are_entries_safe_to_read():
            return []
        # Reading NCCL's entries queries CUDA events, which would break a graph capture.
        with self._cuda.no_capture() as allowed:
            counters = self.counters()
            if allowed and counters != self._cached[0]:
                self._cached = counters, recorder.summarise(recorder.read_entries(), self._created)
        return self._cached[1] if allowed else []
