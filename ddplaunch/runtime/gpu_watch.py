"""Keeps an eye on the job's GPUs, from threads: a hung driver must not hang the supervisor."""

import functools
import threading
from collections.abc import Callable

from ..core.events import GpusChecked
from ..gpu import memory, nvml
from ..gpu.health import Health
from ..job.spec import JobSpec
from ..protocol.verdicts import Finding
from ..reaper import linux
from .loop import Loop
from .reporting.output import Output

_FIRST_LOOK, _SLOWEST_LOOK = 1.0, 30.0


class GpuWatch:
    """Reads the GPUs' memory and health. The loop calls its public methods; threads of its own call the driver."""

    def __init__(self, spec: JobSpec, loop: Loop, output: Output) -> None:
        self._devices, self._loop, self._output = spec.devices, loop, output
        self._nproc = spec.nproc
        self._used = set(range(spec.nproc))  # positions; a stranger's trouble on another GPU is not the job's
        self._before: list[nvml.Usage] = []  # each GPU's usage before the job began
        self._health: list[Health] = []
        self._seen_during_job: set[int] = set()
        self._attempt_over: threading.Event | None = None
        self._latest = GpusChecked()

    def check(self, *, begins_attempt: bool) -> None:
        if begins_attempt:
            self._latest = GpusChecked()
        self._loop.in_thread(self._begin_attempt if begins_attempt else self._check, self._answer)

    def _answer(self, checked: GpusChecked | None) -> None:
        self._latest = checked or GpusChecked(self._latest.faults)
        self._loop.post(self._latest)

    def _read(self) -> list[nvml.Usage]:
        return [nvml.usage(uuid) for uuid in self._devices.uuids]

    def _begin_attempt(self) -> GpusChecked:
        for gpu in self._health:
            gpu.begin_attempt()
        if not self._before:
            usages, entries = self._read(), self._devices.entries
            if self._attempt_over is None:  # once ranks have started, our memory cannot be told from others'
                self._before = usages
                for warning in memory.filled_by_others(entries[: self._nproc], usages):
                    self._loop.call_soon(functools.partial(self._output.warn, warning, warning))
                named = zip(entries, self._devices.uuids, strict=False)
                self._health = [Health(entry, uuid, self._output.host) for entry, uuid in named]
        return GpusChecked()

    def _check(self) -> GpusChecked:
        if self._attempt_over and self._attempt_over.is_set():
            return GpusChecked(self._latest.faults, self._held())
        used = [gpu for position, gpu in enumerate(self._health) if position in self._used]
        return GpusChecked([fault for gpu in used for fault in gpu.faults()])

    def _held(self) -> dict[str, int]:
        earlier = {pid for usage in self._before for pid in usage.processes}

        def is_stranger(pid: int) -> bool:
            return pid not in earlier and (pid not in self._seen_during_job or linux.describe(pid) is not None)

        held = memory.still_held(self._before, self._read(), is_stranger) if self._before else {}
        return {self._devices.entries[position]: size for position, size in held.items()}

    def watch(self, rank_pids: Callable[[], list[int]]) -> None:
        self._attempt_over = threading.Event()
        if self._before:
            threading.Thread(target=self._watch, args=(rank_pids, self._attempt_over), daemon=True).start()

    def _watch(self, rank_pids: Callable[[], list[int]], over: threading.Event) -> None:
        pause = _FIRST_LOOK
        while not over.wait(pause):
            pause, now, ours = min(pause * 1.5, _SLOWEST_LOOK), self._read(), rank_pids()
            self._seen_during_job.update(pid for usage in now for pid in usage.processes)
            self._used.update(position for position, usage in enumerate(now) if usage.processes.keys() & set(ours))
            if crowded := memory.crowding(ours, self._before, now):
                finding = Finding(crowded.tag, crowded.local_ranks, [crowded])
                self._loop.call_soon(functools.partial(self._output.show_finding, finding))

    def end_attempt(self, rank_pids: list[int]) -> None:
        self._seen_during_job.update(rank_pids)
        if self._attempt_over:
            self._attempt_over.set()
