"""Writes a file's next version beside it and then renames, so that a kill leaves the old version whole."""

import contextlib
import functools
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from ..reaper import linux

# On any other file system, another client may hold the old file open, and would go on loading it.
_LOCAL_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay")


def partial_name(path: str, pid: int) -> str:
    """Return where the next version lies just before the rename, or all along if unnamed files are unsupported."""
    folder, name = os.path.split(os.path.realpath(path))
    return os.path.join(folder, f".{name[-50:]}.{pid}.ddplaunch-partial")


@functools.lru_cache(maxsize=8)
def is_local(path: str, mount_table: str) -> bool:
    mounts = (line.split() for line in mount_table.splitlines())
    kinds = {point.replace("\\040", " "): kind for _, point, kind, *_ in mounts}
    return next((kinds[str(at)] for at in (path, *Path(path).parents) if str(at) in kinds), "") in _LOCAL_FILE_SYSTEMS


def _attributes(file: str | int) -> dict[str, bytes]:
    try:
        return {name: os.getxattr(file, name) for name in os.listxattr(file)}
    except OSError:  # the file system has no extended attributes
        return {}


@functools.cache
def _alias_folder(scratch: str, prefix: str, pid: int, fd: int) -> str:
    """Return a folder that no other save under way has. It is reused, since removing one can wait for the disk."""
    import tempfile

    return tempfile.mkdtemp(prefix=prefix, suffix=f".{pid}.{fd}", dir=scratch)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


class Replacement:
    """The next version of one file, within one save on one thread. The saver writes to `alias`."""

    def __init__(self, path: str, scratch: str, cleanup: contextlib.ExitStack) -> None:
        """Raises OSError if the result would differ from writing in place by more than the inode."""
        self._path, self._partial = os.path.realpath(path), partial_name(path, os.getpid())
        old = os.stat(self._path)
        is_plain = stat.S_ISREG(old.st_mode) and old.st_nlink == 1 and os.access(path, os.W_OK)
        # An open handle would stay with the old version. An empty file is often a temporary one that a parent holds.
        is_free = is_plain and old.st_size and self._path not in linux.open_files().values()
        if not (is_free and is_local(self._path, linux.read_text("/proc/self/mounts")) and scratch.isascii()):
            raise OSError("it must be written in place")
        try:
            self._fd = os.open(os.path.dirname(self._path), os.O_TMPFILE | os.O_RDWR, 0o600)
        except OSError:
            self._fd = os.open(self._partial, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
        cleanup.callback(_remove, self._partial)
        cleanup.callback(os.close, self._fd)
        os.fchown(self._fd, old.st_uid, old.st_gid)
        os.fchmod(self._fd, stat.S_IMODE(old.st_mode))
        if _attributes(self._fd) != _attributes(self._path):  # ACLs are among these
            raise OSError("its extended attributes would be lost")
        # torch names its archive after the file, unless the path is not ASCII. So the alias is alike in both.
        folder = _alias_folder(scratch, "save" if path.isascii() else "sauvé", os.getpid(), self._fd)
        os.makedirs(folder, 0o700, exist_ok=True)  # a cleaner of /tmp may have come by
        self.alias = os.path.join(folder, os.path.basename(path))
        cleanup.callback(_remove, self.alias)
        os.symlink(f"/proc/self/fd/{self._fd}", self.alias)
        os.close(os.open(self.alias, os.O_WRONLY))

    def commit(self) -> None:
        try:
            if not os.fstat(self._fd).st_nlink:  # only with a `dir_fd` does Python's link follow the link in /proc
                os.link(f"/proc/self/fd/{self._fd}", self._partial, src_dir_fd=self._fd)
            os.replace(self._partial, self._path)
        except OSError:  # the rename fails if, say, the file is a mount point
            shutil.copyfile(self.alias, self._path)


@contextlib.contextmanager
def replacement_for(path: str, size: int, scratch: str) -> Iterator[Replacement | None]:
    """Yield None if the file must be written in place. `size` is the least that its next version takes."""
    with contextlib.ExitStack() as cleanup:
        replacement = None
        with contextlib.suppress(OSError, UnicodeError):
            writers = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            if shutil.disk_usage(path).free > size * writers or not fits_in_place(path, size):
                replacement = Replacement(path, scratch, cleanup)
        yield replacement


def fits_in_place(path: str, size: int) -> bool:
    """A save that does not fit in place fails either way, and need not destroy the old version."""
    return size <= shutil.disk_usage(path).free + os.path.getsize(path)
