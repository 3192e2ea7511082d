"""After a success: tells the core which processes the script has left behind, and how much each writes or sends."""

import os
from dataclasses import dataclass

from ...core.events import Leftover, LeftoversSeen
from ...reaper import descriptors, linux
from ...reaper.socket_counts import SocketCount, socket_counts
from ..loop import Loop
from ..ranks.keeper_client import KeeperClient
from .file_kinds import is_log


class LeftoverWatch:
    """Measures one attempt's leftover processes. The loop calls `look`, and one thread at a time measures."""

    def __init__(self, loop: Loop, keeper: KeeperClient, attempt: int) -> None:
        self._loop, self._keeper, self._attempt = loop, keeper, attempt
        self._gauge, self._is_looking = _Gauge(), False

    def look(self) -> None:
        if self._is_looking:
            return
        # We walk twice, since a process that forks and exits during one walk can hide its child from it.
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
    """One process's counts of bytes, which only grow. Any of them may be missing, as under gVisor."""

    written: dict[int, int]  # by thread; the process's own count would take in what its brief commands pipe about
    to_disk: int  # bytes written to disk, its brief commands included
    sizes: dict[str, int]  # of the files that it has open for writing, which grow even within one long call
    sockets: dict[int, SocketCount]
    holds_a_file: bool

    @classmethod
    def of(cls, pid: int, sockets: dict[int, SocketCount]) -> "_Sample":
        counts = {thread: linux.io(pid, thread=thread) for thread in map(int, linux.threads(pid))}
        # The standard streams, and deleted files such as shared tensors, are merely inherited.
        files = [file for file in descriptors.regular_files(pid) if not file.path.endswith(" (deleted)")]
        return cls(
            {thread: io.written for thread, io in counts.items() if io},
            min(linux.written_to_disk(pid), (linux.io(pid) or linux.Io()).written),
            {file.path: file.size for file in files if file.is_written and not is_log(file.path)},
            {inode: sockets[inode] for inode in descriptors.socket_inodes(pid) & sockets.keys()},
            any(file.fd > 2 and not is_log(file.path) for file in files),
        )

    def moved_since(self, before: "_Sample") -> int:
        written = sum(count - before.written.get(thread, 0) for thread, count in self.written.items())
        grown = sum(size - before.sizes.get(path, size) for path, size in self.sizes.items())
        sent = 0
        for inode, now in self.sockets.items():
            then = before.sockets.get(inode, SocketCount(0, 0))
            sent += max(now.sent - then.sent, abs(now.unsent - then.unsent))
        return max(written, self.to_disk - before.to_disk, grown, sent, 0)


class _Gauge:
    """Compares each look with the one before, on one thread at a time. A first look counts for nothing."""

    def __init__(self) -> None:
        self._samples: dict[int, _Sample] = {}

    def read(self, processes: list[linux.Process]) -> list[Leftover]:
        before, sockets, leftovers = self._samples, socket_counts(), []
        self._samples = {process.pid: _Sample.of(process.pid, sockets) for process in processes}
        for process in processes:
            sample = self._samples[process.pid]
            is_sending = any(count.unsent for count in sample.sockets.values())
            may_go_on = sample.holds_a_file or is_sending or linux.is_main_thread_running(process.pid)
            moved = sample.moved_since(before.get(process.pid, sample))
            leftovers.append(Leftover(process.pid, _name_of(process), moved, may_go_on))
        return leftovers


def _name_of(process: linux.Process) -> str:
    """Return the process's name and its script. Other arguments are left out: one may be a secret."""
    first_argument = next((word for word in linux.command_line(process.pid)[1:] if not word.startswith("-")), "")
    script = os.path.basename(first_argument)
    is_script = script.endswith((".py", ".sh")) and first_argument.split() == [first_argument]
    return f"{process.name} {script}" if is_script and script != process.name else process.name
