"""The regular files and the sockets that another process holds open."""

import contextlib
import os
import stat
from typing import NamedTuple

from . import linux

_NOT_ON_A_DISK = ("/proc/", "/sys/", "/memfd:")


class OpenFile(NamedTuple):
    fd: int
    path: str
    position: int
    size: int
    is_written: bool


def regular_files(pid: int) -> list[OpenFile]:
    """List the regular files that the process has open. This blocks if a file system hangs."""
    found = []
    for fd, path in linux.open_files(pid).items():
        if not path.startswith("/") or path.startswith(_NOT_ON_A_DISK):
            continue
        with contextlib.suppress(OSError):
            status = os.stat(f"/proc/{pid}/fd/{fd}")
            if stat.S_ISREG(status.st_mode):
                position, flags = linux.position_and_flags(pid, fd)
                found.append(OpenFile(fd, path, position, status.st_size, bool(flags & (os.O_WRONLY | os.O_RDWR))))
    return found


def socket_inodes(pid: int) -> set[int]:
    targets = linux.open_files(pid).values()
    return {int(target.removeprefix("socket:[").rstrip("]")) for target in targets if target.startswith("socket:[")}
