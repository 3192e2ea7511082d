"""After a success: tells the core which processes the script has left behind, and how much data each moves."""

import os
import time
from dataclasses import dataclass

from ..core.events import Leftover, LeftoversSeen
from ..reaper import descriptors, linux
from ..reaper.descriptors import OpenFile
from ..reaper.socket_counts import SocketCount, socket_counts
from .file_kinds import is_log, kind_of
from .keeper_client import KeeperClient
from .loop import Loop

_SIZEABLE = 1 << 16  # bytes
_COMPUTING = 0.1  # of a core
_CPU_WINDOW = 1.0  # the kernel counts in hundredths of a second, too coarsely for a shorter one
_LONG_CALL = 2.0  # longer than a heartbeat's fsync
_POLLING_WEIGHT = 1 / 64


class LeftoverWatch:
    def __init__(self, loop: Loop, keeper: KeeperClient, attempt: int) -> None:
        self._loop, self._keeper, self._attempt = loop, keeper, attempt
        self._gauge, self._is_looking = _Gauge(), False

    def look(self) -> None:
        if self._is_looking:
            return
        # Twice, since a process that forks and exits during one walk can hide its child from it.
        if processes := self._keeper.strays() or self._keeper.strays():
            self._is_looking = True
            self._loop.in_thread(lambda: self._gauge.read(processes), self._tell)  # a file system may hang
        else:
            self._tell([])

    def _tell(self, leftovers: list[Leftover] | None) -> None:
        self._is_looking = False
        if leftovers is not None:
            self._loop.post(LeftoversSeen(self._attempt, leftovers))


@dataclass
class _Sample:
    threads: dict[int, linux.Io]
    written: int  # unlike the threads' counts, these two take in each command that it has run
    written_to_disk: int
    files: list[OpenFile]
    sockets: set[int]
    is_in_disk_wait: bool

    @classmethod
    def of(cls, process: linux.Process) -> "_Sample":
        pid = process.pid
        threads = {thread: io for thread in map(int, linux.threads(pid)) if (io := linux.io(pid, thread=thread))}
        files = [file for file in descriptors.regular_files(pid) if not is_log(file.path)]
        written, to_disk = (linux.io(pid) or linux.Io()).written, linux.written_to_disk(pid)
        return cls(threads, written, to_disk, files, descriptors.socket_inodes(pid), linux.is_in_disk_wait(pid))

    @property
    def checkpoints(self) -> set[tuple[str, int]]:
        return {(file.path, file.position) for file in self.files if kind_of(file.path) == "checkpoint"}


class _Gauge:
    """Compares each look with the one before. A first look at a process counts for nothing: that may be history."""

    def __init__(self) -> None:
        self._samples: dict[int, _Sample] = {}
        self._cpu: dict[int, tuple[float, float]] = {}  # when it was read, and the seconds
        self._in_disk_wait_since: dict[int, float] = {}
        self._sockets: dict[int, SocketCount] | None = None
        self._carried_at_first: dict[int, int] | None = None

    def read(self, processes: list[linux.Process]) -> list[Leftover]:
        samples = {process.pid: _Sample.of(process) for process in processes}
        sockets = socket_counts() if any(sample.sockets for sample in samples.values()) else {}
        if self._carried_at_first is None:
            self._carried_at_first = {inode: count.carried for inode, count in (sockets or {}).items()}
        leftovers = [self._compare(process, samples[process.pid], sockets) for process in processes]
        self._samples, self._sockets = samples, sockets
        self._cpu = {pid: reading for pid, reading in self._cpu.items() if pid in samples}
        return leftovers

    def _compare(self, process: linux.Process, sample: _Sample, sockets: dict[int, SocketCount] | None) -> Leftover:
        before = self._samples.get(process.pid, sample)
        moved = _bytes_written(before, sample) + _bytes_read(before, sample) + self._bytes_carried(sample, sockets)
        is_in_one_call = self._is_in_long_call(process.pid, sample.is_in_disk_wait and not moved)
        return Leftover(
            process.pid,
            _name_of(process),
            max(moved, 0),
            is_at_work=is_in_one_call or bool(sample.checkpoints - before.checkpoints),
            may_go_on=self._is_computing(process.pid) or _is_mid_file(sample) or self._is_mid_upload(sample, sockets),
        )

    def _is_in_long_call(self, pid: int, is_waiting: bool) -> bool:
        """A large write, or a copy by the kernel, is counted only when it returns."""
        if not is_waiting:
            self._in_disk_wait_since.pop(pid, None)
            return False
        now = time.monotonic()
        return now - self._in_disk_wait_since.setdefault(pid, now) >= _LONG_CALL

    def _bytes_carried(self, sample: _Sample, sockets: dict[int, SocketCount] | None) -> int:
        if sockets is None or self._sockets is None:
            return 0
        total = 0
        for inode in sample.sockets & sockets.keys():
            now, before = sockets[inode], self._sockets.get(inode, SocketCount(0, 0))
            total += max(now.carried - before.carried, abs(now.unsent - before.unsent))
        return total

    def _is_mid_upload(self, sample: _Sample, sockets: dict[int, SocketCount] | None) -> bool:
        """The other end may be slow to take the data, or to confirm it."""
        if sockets is None:
            return bool(sample.sockets)
        at_first = self._carried_at_first or {}
        own = {inode: sockets[inode] for inode in sample.sockets & sockets.keys()}
        return any(count.carried - at_first.get(inode, 0) + count.unsent >= _SIZEABLE for inode, count in own.items())

    def _is_computing(self, pid: int) -> bool:
        now, seconds = time.monotonic(), linux.cpu_seconds(pid, with_children=False)
        then, seconds_then = self._cpu.setdefault(pid, (now, seconds))
        if now - then < _CPU_WINDOW:
            return False
        self._cpu[pid] = now, seconds
        return seconds - seconds_then >= _COMPUTING * (now - then)


def _bytes_written(before: _Sample, sample: _Sample) -> int:
    """What brief commands pipe to each other counts for little: a monitor may run `ps | grep` in a loop."""
    own = sum(io.written - before.threads.get(thread, linux.Io()).written for thread, io in sample.threads.items())
    with_commands = sample.written - before.written
    to_disk = min(sample.written_to_disk - before.written_to_disk, with_commands)
    return max(own, to_disk, int(with_commands * _POLLING_WEIGHT))


def _bytes_read(before: _Sample, sample: _Sample) -> int:
    """With no file open they count for little: a monitor reads a good deal of /proc."""
    read = sum(io.read - before.threads.get(thread, linux.Io()).read for thread, io in sample.threads.items())
    has_file = any(file.size >= _SIZEABLE and not file.is_written for file in (*before.files, *sample.files))
    return read if has_file else int(read * _POLLING_WEIGHT)


def _is_mid_file(sample: _Sample) -> bool:
    """The standard streams, and deleted files such as shared tensors, are merely inherited."""
    own = (file for file in sample.files if file.fd > 2 and not file.path.endswith(" (deleted)"))
    return bool(sample.checkpoints) or any(file.size >= _SIZEABLE and file.position for file in own)


def _name_of(process: linux.Process) -> str:
    """With its script, and no other argument: one may be a secret."""
    first_argument = next((word for word in linux.command_line(process.pid)[1:] if not word.startswith("-")), "")
    script = os.path.basename(first_argument)
    is_script = script.endswith((".py", ".sh")) and first_argument.split() == [first_argument]
    return f"{process.name} {script}" if is_script and script != process.name else process.name
