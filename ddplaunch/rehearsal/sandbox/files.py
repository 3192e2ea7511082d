"""Questions about a path that follow no link at its end."""

import os
from collections.abc import Iterator

State = tuple[int, int, int]  # a file's inode, size and time


def state_of(path: str) -> State | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def is_a_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def paths_under(folder: str) -> Iterator[str]:
    """Yield all that a folder holds, each inner folder before its contents."""
    for parent, folders, files in os.walk(folder):
        yield from (os.path.join(parent, name) for name in (*folders, *files))
