"""During a stop: tells the core which checkpoints are being written, and which ranks are leaving by themselves."""

import math
import os
import time
from collections.abc import Collection

from ...checkpoints.formats import is_checkpoint
from ...core.events import OpenWrite, Save, StopStatus
from ...protocol import counters
from ...reaper import linux, tree
from ..loop import Loop
from ..ranks.local_ranks import LocalRanks
from ..ranks.rank import Rank
from .file_kinds import kind_of
from .save_growth import SaveGrowth, SavingProcess

_FRESH = 3.0  # a file that has not changed for this long is merely being kept open
_LOOK_AT_FILES_EVERY = 0.1
_QUIET_EXIT = 2.0  # a rank that is on its way out is left to it until it has been idle this long

Files = tuple[list[OpenWrite], dict[str, list[int]]]


class SaveWatch:
    """Follows one attempt's saves during a stop. The loop enters it, and one thread at a time reads the files."""

    def __init__(self, loop: Loop, ranks: LocalRanks, saved_paths: Collection[str]) -> None:
        self._loop, self._ranks, self._saved_paths = loop, ranks, saved_paths
        self._growth = SaveGrowth()
        self._writes: list[OpenWrite] | None = None  # None until the files have been looked at
        self._sizes: dict[str, list[int]] = {}
        self._look_at_files_at = 0.0
        self._is_signal_announced = False
        self._told: StopStatus | None = None

    def look(self) -> None:
        if time.monotonic() >= self._look_at_files_at:
            pids = [child.pid for child in self._ranks.children if child.pid and not child.is_over]
            writers = {
                name: SavingProcess(rank.probe.pid, rank.saving.path, rank.transcript.size)
                for name, rank in self._writers().items()
                if rank.probe
            }
            saved_paths = set(self._saved_paths)
            self._look_at_files_at = math.inf
            self._loop.in_thread(lambda: self._look_at_files(pids, writers, saved_paths), self._take_files)
        self._tell()

    def _look_at_files(self, rank_pids: list[int], writers: dict[str, SavingProcess], saved_paths: set[str]) -> Files:
        """Find the open writes and their sizes. This runs in a thread, since a file system may hang."""
        pids = [pid for rank in rank_pids for pid in (rank, *(process.pid for process in tree.descendants(rank)))]
        writes = [write for pid in pids for write in _open_writes(pid)]
        sizes = {write.path: [_size(write.path)] for write in writes}
        return writes, sizes | {name: self._growth.measure(writer, saved_paths) for name, writer in writers.items()}

    def _take_files(self, files: Files | None) -> None:
        self._writes, self._sizes = files or ([], {})
        self._look_at_files_at = time.monotonic() + _LOOK_AT_FILES_EVERY
        self._tell()

    def announce_signal(self, is_coming: bool) -> None:
        self._is_signal_announced = is_coming
        for rank in self._ranks.all_ranks:
            if rank.probe:
                rank.probe.page.values[counters.SIGNAL_COMING] = is_coming
        self._tell()

    def _writers(self) -> dict[str, Rank]:
        saving = (rank for rank in self._ranks.all_ranks if rank.is_saving)
        return {rank.saving.path or f"rank {rank.view.rank}'s checkpoint": rank for rank in saving}

    def _tell(self) -> None:
        ranks = self._ranks
        pages = [rank.probe.page.values for rank in ranks.all_ranks if rank.probe]
        status = StopStatus(
            ranks.attempt,
            saves=[Save(name, rank.saved_at, _is_blocked_in_save(rank)) for name, rank in self._writers().items()],
            last_save_ended_at=max((rank.saved_at for rank in ranks.all_ranks if rank.is_probed), default=0.0),
            writes=self._writes,
            sizes=self._sizes,
            steps=int(sum(page[counters.BACKWARDS] + page[counters.BEATS] for page in pages)),
            is_signal_announced=self._is_signal_announced,
            leaving=[own.local_rank for own in ranks.started if _is_leaving(own.rank)],
            has_workers=bool(ranks.workers.living),
        )
        if status != self._told:
            self._told = status
            self._loop.post(status)

    def unfinished(self, dumps_are_saves: bool) -> dict[str, bool]:
        """The files that are being saved, each with whether the save is atomic."""
        kinds = ("checkpoint", "dump") if dumps_are_saves else ("checkpoint",)
        writes = [write for write in self._writes or [] if write.kind in kinds]
        still_open = [write.path for write in writes if linux.open_files(write.pid).get(write.fd) == write.path]
        announced = {name: rank.saving.is_atomic for name, rank in self._writers().items()}
        return announced | dict.fromkeys(still_open, False)


def _is_blocked_in_save(rank: Rank) -> bool:
    threads = [stack.frames for stack in rank.view.evidence.stacks] if rank.view.evidence else []
    saving = [frames for frames in threads if any(frame.function == "_save_state_dict" for frame in frames)]
    return bool(saving) and all(frames[-1].file.endswith("distributed_c10d.py") for frames in saving)


def _is_leaving(rank: Rank) -> bool:
    if not (rank.view.alive and rank.view.ending):
        return False
    rank.observe(time.monotonic())
    return rank.clock.quiet < _QUIET_EXIT


def _open_writes(pid: int) -> list[OpenWrite]:
    found = []
    for fd, path in linux.open_files(pid).items():
        changed = linux.rewritten_at(pid, fd) if path.startswith("/") else None
        if changed is None or time.time() - changed >= _FRESH:
            continue
        if kind := kind_of(path) or ("dump" if is_checkpoint(path) else None):
            found.append(OpenWrite(pid, fd, path, kind))
    return found


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0
