"""Keeps an eye on the job's GPUs, from a thread: a hung driver must not hang the supervisor."""

import functools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..gpu import memory, nvml
from ..gpu.health import Health
from ..protocol.observations import GpuFault
from ..reaper import linux
from ..words import size
from .node import Node

_FIRST_LOOK, _SLOWEST_LOOK = 1.0, 30.0
_NVML_WAIT, _HEALTH_WAIT = 5.0, 2.0


class GpuWatch:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._uuids = node.spec.devices.uuids
        self._seen_during_job: set[int] = set()
        self._before = self._read_in_time() if self._uuids else None
        for warning in memory.filled_by_others(node.spec.devices.entries[: node.spec.nproc], self._before or []):
            node.warn(warning, warning)
        self._used = set(range(node.spec.nproc))  # positions; a stranger's trouble on another GPU is not the job's
        self._health: list[Health] = (self._before and node.loop.offload(self._subscribe, _NVML_WAIT)) or []
        self._has_watched = False

    def _subscribe(self) -> list[Health]:
        named = zip(self._node.spec.devices.entries, self._uuids, strict=False)
        return [Health(entry, uuid, self._node.host) for entry, uuid in named]

    def _ask_of_health(self, question: Callable[[int, Health], list[GpuFault] | None]) -> list[GpuFault] | None:
        def ask() -> list[GpuFault]:
            return [fault for position, gpu in enumerate(self._health) for fault in question(position, gpu) or []]

        found = self._node.loop.offload(ask, _HEALTH_WAIT) if self._health else None
        if found is None:  # a driver that hangs is waited for only once
            self._health = []
        return found

    def faults(self) -> list[GpuFault] | None:
        """Of the job's GPUs in this attempt. None if the driver does not answer."""
        return self._ask_of_health(lambda position, gpu: gpu.faults() if position in self._used else [])

    def _read(self) -> list[nvml.Usage]:
        return [nvml.usage(uuid) for uuid in self._uuids]

    def _read_in_time(self) -> list[nvml.Usage] | None:
        return self._node.loop.offload(self._read, _NVML_WAIT)

    @contextmanager
    def watching(self, rank_pids: Callable[[], list[int]]) -> Iterator[None]:
        over = threading.Event()

        def watch(before: list[nvml.Usage]) -> None:
            pause = _FIRST_LOOK
            while not over.wait(pause):
                pause, now = min(pause * 1.5, _SLOWEST_LOOK), self._read()
                self._seen_during_job.update(pid for usage in now for pid in usage.processes)
                ours = set(rank_pids())
                self._used.update(position for position, usage in enumerate(now) if ours & usage.processes.keys())
                if warning := memory.crowding(rank_pids(), before, now):
                    self._node.loop.call_soon(functools.partial(self._node.warn, "crowding", warning))

        if self._has_watched:
            self._ask_of_health(lambda _, gpu: gpu.begin_attempt())
        self._has_watched = True
        if self._before:
            threading.Thread(target=watch, args=(self._before,), daemon=True).start()
        try:
            yield
        finally:
            over.set()
            self._seen_during_job.update(rank_pids())

    def await_release(self, limit: float) -> None:
        """A GPU's memory can outlast its process, and the next attempt would run out."""
        node, before, deadline = self._node, self._before, time.monotonic() + limit
        if not before:
            return
        earlier = {pid for usage in before for pid in usage.processes}

        def is_stranger(pid: int) -> bool:
            return pid not in earlier and (pid not in self._seen_during_job or linux.describe(pid) is not None)

        while held := memory.still_held(before, self._read_in_time() or before, is_stranger):
            if time.monotonic() >= deadline or node.loop.until(lambda: node.interrupts.is_urgent, 0.1):
                entries = node.spec.devices.entries
                where = ", ".join(f"{size(amount)} on GPU {entries[position]}" for position, amount in held.items())
                node.warn("held", f"the job's processes are gone, but memory has not come back: {where}")
                return
            if node.interrupts.signum:
                deadline = min(deadline, time.monotonic() + 2)
