"""A probe's connection to the supervisor: its socket, and its shared page."""

import ctypes
import faulthandler
import fcntl
import os
import socket
import threading
from time import monotonic, sleep

from .. import debug_log
from ..protocol import ring
from ..protocol.codec import Message
from ..protocol.counters import CounterPage
from ..protocol.frames import Frame
from ..protocol.probe import Hello, Joining, ProbeDegraded, SiteSeen
from ..protocol.settings import Settings
from ..protocol.wire import Channel
from ..reaper import linux

_HIGH_FD = 900  # far from the numbers that a script's own files get, before or after it has closed ours


class Connection:
    """A rank's socket and shared page. Any thread may send. Call `forked` in the child after every fork."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.page = CounterPage()
        self.ring = ring.Writer(self.page.ring)
        self.channel: Channel | None = None  # None while dormant: in the template, a loader worker, any fork
        self.is_child = settings.role == "child"
        self.rank = settings.rank
        self.world: int | None = None  # the world size, once the rank has begun to join a group
        self._socket_inode = 0
        self._connecting = threading.Lock()
        self._dumps_crashes = False
        self._sites: list[SiteSeen] = []
        self._unreported: list[ProbeDegraded] = []

    def connect(self, rank: int) -> None:
        with Channel.connect(self.settings.socket, timeout=60).socket as connection:
            channel = Channel(socket.socket(fileno=_out_of_the_way(connection.detach())))
        page_fd, dump_fd = _shared(self.page), _out_of_the_way(linux.memory_file())
        hello = Hello(os.getpid(), self.settings.attempt, self.settings.rank, rank if self.is_child else None)
        channel.send(hello, [page_fd, dump_fd])
        os.close(page_fd)
        self.rank, self.channel, self._socket_inode = rank, channel, os.fstat(channel.fileno()).st_ino
        self._dumps_crashes |= self.is_child or not faulthandler.is_enabled()
        if self._dumps_crashes:
            faulthandler.enable(dump_fd)  # all threads, since gloo and NCCL abort from threads without Python
        faulthandler.register(linux.DUMP_SIGNAL, dump_fd, all_threads=False)
        for site in self._sites:
            self.send(site)
        while self._unreported:
            self.send(self._unreported.pop())

    def _owns_socket(self, channel: Channel) -> bool:
        try:
            return os.fstat(channel.fileno()).st_ino == self._socket_inode
        except OSError:
            return False

    def usable_channel(self) -> Channel | None:
        """Return the channel, reconnecting if the script has closed its descriptor, which is then not ours to close."""
        if self.channel and not self._owns_socket(self.channel):
            if not self._connecting.acquire(timeout=1):
                return None
            try:
                if not self._owns_socket(self.channel):
                    self.channel.socket.detach()
                    self.connect(self.rank)
                    if self.world is not None:
                        self.channel.send(Joining(self.world), wait=False)
            finally:
                self._connecting.release()
        return self.channel

    def forked(self) -> None:
        if self.channel and self._owns_socket(self.channel):
            self.channel.socket.close()
        elif self.channel:
            self.channel.socket.detach()
        self.channel = self.world = None
        self.is_child = True
        self.page = CounterPage()
        self.ring = ring.Writer(self.page.ring)
        self._sites = []
        self._connecting = threading.Lock()

    def send(self, message: Message) -> None:
        """Send without waiting. The probe's thread sends what does not fit now."""
        if channel := self.usable_channel():
            channel.send(message, wait=False)

    def number_site(self, frames: list[Frame]) -> int:
        """Send these frames, and return the number by which events in the ring can refer to them."""
        self._sites.append(site := SiteSeen(len(self._sites) + 1, frames))
        self.send(site)
        return site.number

    def flush(self, limit: float) -> None:
        deadline = monotonic() + limit
        while (channel := self.usable_channel()) and channel.backlog and monotonic() < deadline:
            channel.flush()
            sleep(0.002)

    def degraded(self, what: str) -> None:
        """Report a fault of the probe's. Call this while the fault is being handled."""
        debug_log.swallowed(what)
        message = ProbeDegraded(what.partition(": ")[0][:40], what[:500])
        if self.channel and self._owns_socket(self.channel):
            self.send(message)
        else:
            self._unreported.append(message)


def _shared(page: CounterPage) -> int:
    """Move the page into a new file, and return its descriptor, which the caller may close."""
    fd = linux.memory_file()
    os.write(fd, page.memory)
    linux.map_shared(fd, len(page.memory), ctypes.addressof(ctypes.c_char.from_buffer(page.memory)))
    return fd


def _out_of_the_way(fd: int) -> int:
    lowest = min(_HIGH_FD, os.sysconf("SC_OPEN_MAX") - 16)
    try:
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, lowest)
    finally:
        os.close(fd)
