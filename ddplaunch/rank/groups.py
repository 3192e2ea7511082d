"""The adapter for torch.distributed's private parts: its groups, its flight recorder and its store client."""

import inspect
import json
import os
import pickle
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from ..observations import Collective, Group
from .cuda import Cuda
from .link import Link

_KEPT = 24
_GLOO_CLEAN_UP = 0.05
_ITEM_SIZES = {"Double": 8, "Long": 8, "ComplexFloat": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}


@dataclass
class Created:
    members: list[int]
    at_ns: int


class Groups:
    def __init__(self, link: Link, cuda: Cuda, wake: Callable[[int], None]) -> None:
        self._link, self._cuda, self._wake = link, cuda, wake
        self._created: dict[str, Created] = {}
        self._cached: tuple[object, list[Group]] = (None, [])
        self._c10d: Any = None
        self.world = 0
        link.on_import("torch.distributed.distributed_c10d", self._watch_groups)
        link.on_import("torch.distributed.rendezvous", self._watch_store_client)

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

    def let_gloo_finish(self, *_: Any, **__: Any) -> None:
        """gloo's threads need the GIL to let go of the last collective. If the group is freed first, torch joins
        them while holding the GIL, and a job that has done all its work hangs for ever."""
        if self._created:
            time.sleep(_GLOO_CLEAN_UP)

    def _watch_store_client(self, rendezvous: Any) -> None:
        """torch takes a launcher to serve whatever address it is given; make that hold for ours alone."""
        original, link = rendezvous._create_c10d_store, self._link

        def create_store(hostname: str, port: int, rank: int, world_size: int, *args: Any, **kwargs: Any) -> Any:
            link.safely(self._joining, rank, world_size)
            changes = {"TORCHELASTIC_USE_AGENT_STORE": "False"}
            if port == link.settings.store_port:
                hostname = link.settings.store_host or hostname
                changes = {"MASTER_ADDR": hostname}
            before = {key: os.environ[key] for key in changes if key in os.environ}
            os.environ.update({key: changes[key] for key in before})
            try:
                return original(hostname, port, rank, world_size, *args, **kwargs)
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            finally:
                os.environ.update(before)

        rendezvous._create_c10d_store = create_store

    def _recorders(self) -> list[Callable[[bool], Any]]:
        bindings = sys.modules["torch"]._C._distributed_c10d

        def reader(name: str, parse: Callable[[bytes], Any], **options: bool) -> Callable[[bool], Any]:
            return lambda entries: parse(getattr(bindings, name)(includeCollectives=entries, **options))

        found = [reader(name, json.loads) for name in dir(bindings) if name.endswith("_trace_json")]
        if hasattr(bindings, "_dump_nccl_trace") and not hasattr(bindings, "_dump_nccl_trace_json"):
            found.append(reader("_dump_nccl_trace", pickle.loads, includeStackTraces=False))  # made in this process
        return found

    def counters(self) -> tuple[int, bool]:
        """A number that moves with every collective, send and receive, and whether a collective is unfinished."""
        if not self._created:
            return 0, False
        total, waiting = 0, False
        for group in list(self._c10d._world.pg_map):
            try:
                total += group._get_sequence_number_for_group()
            except RuntimeError:  # a backend that keeps no count
                continue
        for recorder in self._recorders():
            for status in recorder(False).get("pg_status", {}).values():
                entered, finished = int(status["last_enqueued_collective"]), int(status["last_completed_collective"])
                total += entered + finished
                waiting |= entered > finished
        return total, waiting

    def snapshot(self) -> list[Group]:
        # Without its cache, torch frees CUDA events that the recorder may be about to query.
        if not self.world or os.environ.get("TORCH_NCCL_CUDA_EVENT_CACHE", "1").lower() in (
            "0",
            "n",
            "no",
            "f",
            "false",
        ):
            return []
        # Reading NCCL's entries queries CUDA events, which would break a graph capture.
        with self._cuda.no_capture() as allowed:
            counters = self.counters()
            if allowed and counters != self._cached[0]:
                entries = [entry for recorder in self._recorders() for entry in recorder(True).get("entries", [])]
                self._cached = counters, summarise(entries, self._created)
        return self._cached[1] if allowed else []


def summarise(entries: list[dict[str, Any]], created: dict[str, Created]) -> list[Group]:
    """The flight recorder's entries, oldest first, as one record for each group and backend."""
    groups: dict[tuple[str, str], Group] = {}
    misnumbered = set()
    for entry in entries:
        name = entry["process_group"][0]
        backend, _, operation = entry["profiling_name"].partition(":")
        if name not in created or entry["time_created_ns"] < created[name].at_ns:
            continue
        if entry.get("is_p2p"):
            # Some versions of torch count a batch of NCCL sends as a collective, on its participants only.
            misnumbered.add((name, backend))
            continue
        group = groups.setdefault((name, backend), Group(name, backend, 0.0, created[name].members))
        group.timeout = entry.get("timeout_ms", 0) / 1000 or float("inf")
        inputs = zip(entry["input_sizes"], entry.get("input_dtypes", []), strict=False)
        size = sum(prod(shape) * _ITEM_SIZES.get(dtype, 1) for shape, dtype in inputs)
        finished = entry["retired"] or entry["state"] == "completed"
        if group.entered == entry["collective_seq_id"]:  # a coalesced batch has one number and several entries
            group.collectives.pop()
        group.collectives.append(Collective(entry["collective_seq_id"], operation, size, finished))
    for group in groups.values():
        older, latest = group.collectives[:-_KEPT], group.collectives[-_KEPT:]
        group.collectives = [collective for collective in older if not collective.finished][:_KEPT] + latest
    return [replace(group, comparable=key not in misnumbered) for key, group in groups.items()]
