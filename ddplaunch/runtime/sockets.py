"""The run's private folder, and the Unix sockets in it that only its owner may call."""

import contextlib
import os
import socket
import tempfile
from collections.abc import Callable

from ..errors import LaunchError
from ..reaper import linux
from .loop import Loop

_LONGEST_FOLDER = 70  # a Unix socket's path has room for about a hundred bytes


def make_scratch(preferred: str = "") -> str:
    """Make the run's private folder. $XDG_RUNTIME_DIR and /dev/shm are not preferred: a logout may empty them."""
    for parent in (preferred, os.environ.get("TMPDIR", ""), "/tmp", "/dev/shm", "/var/tmp"):
        if os.path.isabs(parent) and len(os.fsencode(parent)) <= _LONGEST_FOLDER:
            with contextlib.suppress(OSError):
                return tempfile.mkdtemp(prefix="ddplaunch-", dir=parent)
    raise LaunchError("no temporary folder can be written: tried $TMPDIR, /tmp, /dev/shm and /var/tmp")


class Listener:
    """A Unix socket that accepts only our own user's callers, in the loop's thread."""

    def __init__(self, loop: Loop, path: str, serve: Callable[[socket.socket, int], None]) -> None:
        """`serve` gets each caller with its pid, or 0 if it is in another pid namespace."""
        self._loop, self._serve, self.path = loop, serve, path
        self._socket = socket.socket(socket.AF_UNIX)
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)  # a cleaner of /tmp may have come by
        self._socket.bind(path)
        os.chmod(path, 0o600)
        self._socket.listen(4096)
        self._socket.setblocking(False)
        loop.watch(self._socket.fileno(), self.accept)

    def accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection = self._socket.accept()[0]
                pid, uid = linux.peer(connection)
                if uid == os.geteuid():
                    self._serve(connection, pid)
                else:
                    connection.close()

    def close(self) -> None:
        self._loop.unwatch(self._socket.fileno())
        self._socket.close()
        with contextlib.suppress(OSError):
            os.unlink(self.path)
