"""Messages as lines of JSON, with optional file descriptors, between our own processes."""

import json
import os
import socket
import sys
import threading
from collections import deque
from collections.abc import Sequence

from .. import debug_log
from .codec import Message, Unreadable, decode, dumps

# Where the template, the store and the agent find their socket.
SERVICE_FD = 3
_LONGEST_MESSAGE = 64 << 20


class Channel:
    """One end of a Unix stream socket. A peer that has gone is never an error: `closed` turns true.

    A line that cannot be decoded is received as `Unreadable` at both ends, so that the launcher always hears of it.
    Any thread may send. Only one at a time may receive.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.set_inheritable(False)
        connection.setblocking(True)
        self.socket = connection
        self.closed = False
        self._partial = bytearray()
        self._received_fds: deque[int] = deque()
        self._outbox: deque[tuple[bytes, list[int]]] = deque()
        self._sending = threading.RLock()

    @classmethod
    def from_fd(cls, fd: int) -> "Channel":
        return cls(socket.socket(fileno=fd))

    @classmethod
    def connect(cls, path: str, timeout: float = 5.0) -> "Channel":
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(timeout)
            connection.connect(path)
        except OSError:
            connection.close()
            raise
        return cls(connection)

    def fileno(self) -> int:
        return self.socket.fileno()

    @property
    def backlog(self) -> bool:
        return bool(self._outbox)

    def send(self, message: Message, fds: Sequence[int] = (), *, wait: bool = True) -> None:
        """Send, or without `wait` queue what does not fit. The caller keeps its own descriptors."""
        line = dumps({"type": message.tag, **vars(message), "fds": len(fds)}).encode() + b"\n"
        with self._sending:
            self._outbox.append((line, [os.dup(fd) for fd in fds]))
            self.flush(wait=wait)

    def flush(self, *, wait: bool = False) -> None:
        with self._sending:
            self._flush(socket.MSG_NOSIGNAL | (0 if wait else socket.MSG_DONTWAIT))

    def _flush(self, flags: int) -> None:
        while self._outbox:
            line, fds = self._outbox.popleft()
            rights = b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds)
            try:
                sent = self.socket.sendmsg(
                    [line], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if fds else [], flags
                )
            except BlockingIOError:
                self._outbox.appendleft((line, fds))
                return
            except OSError:
                sent = len(line)
            close_all(fds)
            if sent < len(line):
                self._outbox.appendleft((line[sent:], []))

    def receive(self, *, wait: bool = False) -> list[Message]:
        """Return the messages that have arrived. With `wait`, block until there is one or the peer has gone."""
        messages: list[Message] = []
        while not self.closed:
            flags = 0 if wait and not messages else socket.MSG_DONTWAIT
            try:
                data, ancillary, _, _ = self.socket.recvmsg(1 << 16, socket.CMSG_SPACE(64 * 4), flags)
            except BlockingIOError:
                break
            except OSError:
                data, ancillary = b"", []
            for _, _, rights in ancillary:
                for fd in memoryview(rights).cast("i"):
                    os.set_inheritable(fd, False)
                    self._received_fds.append(fd)
            self._partial += data
            self.closed = not data or len(self._partial) > _LONGEST_MESSAGE
            if b"\n" in data:
                *lines, self._partial = self._partial.split(b"\n")
                messages += map(self._parse, lines)
        return messages

    def _parse(self, line: bytearray) -> Message:
        tag, fds = "", []
        try:
            data = json.loads(line)
            tag = data["type"]
            fds = [self._received_fds.popleft() for _ in range(data.get("fds", 0))]
            message = decode(Message, data)
        except (ValueError, LookupError, TypeError, AttributeError):
            debug_log.swallowed("decoding a message")
            message = Unreadable(tag)
        if isinstance(message, Unreadable):
            close_all(fds)
            if tag != Unreadable.tag and not self.backlog:  # a peer that never reads must not fill our memory
                self.send(message, wait=False)
        elif fds:
            message.fds = fds
        return message

    def close(self) -> None:
        self.closed = True
        self.socket.close()
        close_all([*self._received_fds, *(fd for _, fds in self._outbox for fd in fds)])
        self._received_fds.clear()
        self._outbox.clear()


def close_all(fds: Sequence[int]) -> None:
    for fd in set(fds):
        os.close(fd)
