"""Lines of JSON, with optional file descriptors, between our own processes."""

import dataclasses
import functools
import json
import os
import socket
import sys
import threading
import types
import typing
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Message = dict[str, Any]
Record = TypeVar("Record")

# Where the template, the store and the courier find their socket.
SERVICE_FD = 3
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_LONGEST_MESSAGE = 64 << 20


def dumps(value: object) -> str:
    return json.dumps(value, default=vars, separators=(",", ":"))


def decode(kind: type[Record], data: Any) -> Record:
    """Rebuild a dataclass from its JSON form. Unknown keys are dropped and missing ones take their default."""
    return typing.cast(Record, _decoder(typing.cast(Any, kind))(data))


@functools.cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        present = _decoder(arguments[0])
        return lambda data: None if data is None else present(data)
    if origin is list:
        item = _decoder(arguments[0])
        return lambda data: [item(entry) for entry in data]
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {name: _decoder(hint) for name, hint in typing.get_type_hints(kind).items()}
        return lambda data: kind(**{name: fields[name](value) for name, value in data.items() if name in fields})
    return lambda data: data


class Channel:
    """One end of a Unix stream socket. A peer that has gone is never an error: `closed` turns true."""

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
        line = dumps(message | {"fds": len(fds)} if fds else message).encode() + b"\n"
        with self._sending:
            self._outbox.append((line, [os.dup(fd) for fd in fds]))
            self.flush(wait=wait)

    def flush(self, *, wait: bool = False) -> None:
        with self._sending:
            self._flush(_NO_SIGPIPE | (0 if wait else socket.MSG_DONTWAIT))

    def _flush(self, flags: int) -> None:
        while self._outbox:
            line, fds = self._outbox.popleft()
            rights = b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds)
            try:
                sent = self.socket.sendmsg([line], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] * bool(fds), flags)
            except BlockingIOError:
                self._outbox.appendleft((line, fds))
                return
            except OSError:
                sent = len(line)
            close_all(fds)
            if sent < len(line):
                self._outbox.appendleft((line[sent:], []))

    def receive(self, *, wait: bool = False) -> list[Message]:
        """The messages that have arrived, each with its descriptors under "fds". With `wait`, at least one."""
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
                messages += self._parse(lines)
        return messages

    def _parse(self, lines: list[bytearray]) -> list[Message]:
        messages = []
        try:
            for line in lines:
                message = json.loads(line)
                message["fds"] = [self._received_fds.popleft() for _ in range(message.get("fds", 0))]
                messages.append(message)
        except (ValueError, IndexError, TypeError, AttributeError):
            self.closed = True
        return messages

    def close(self) -> None:
        self.closed = True
        self.socket.close()
        close_all([*self._received_fds, *(fd for _, fds in self._outbox for fd in fds)])
        self._received_fds.clear()
        self._outbox.clear()


def close_all(fds: Sequence[int]) -> None:
    for fd in set(fds):
        os.close(fd)
