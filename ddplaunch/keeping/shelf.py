"""Where and how a file is kept, so that the script sees no difference and runs out of room no sooner."""

import contextlib
import itertools
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from ..reaper import linux
from .formats import files_at

BESIDE = ".ddplaunch-kept"
# On others, such as NFS and Lustre, a quota may be reached long before the free space that they report.
_LOCAL_FILE_SYSTEMS = ("ext4", "xfs", "btrfs", "zfs", "tmpfs", "overlay")


def size_of(path: str) -> int:
    return sum(os.lstat(each).st_size for each in files_at(path))


def free_bytes(path: str) -> int:
    return shutil.disk_usage(os.path.dirname(path)).free


def may_have_quota(path: str) -> bool:
    mounts = (line.split() for line in linux.read_text("/proc/self/mounts").splitlines())
    above = [mount for mount in mounts if Path(path).is_relative_to(mount[1])]
    _, _, kind, options, *_ = max(reversed(above), key=lambda mount: len(mount[1]), default=[""] * 4)
    return kind not in _LOCAL_FILE_SYSTEMS or "quota" in options.replace("noquota", "")


def unused_name(path: str, prefix: str = "", suffix: str = "") -> str:
    folder, name = os.path.split(path)
    marks = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
    names = (os.path.join(folder, f"{prefix}{name[-200:]}{mark}{suffix}") for mark in marks)
    return next(each for each in names if not os.path.lexists(each))


def discard(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            os.unlink(path)
    if os.path.basename(os.path.dirname(path)).startswith(BESIDE):
        with contextlib.suppress(OSError):  # unless more is kept there
            os.rmdir(os.path.dirname(path))


class Shelf:
    """Out of the script's sight: it may list its checkpoints' folder, and choke on a name that it does not know."""

    def __init__(self, own_folder: Callable[[], str]) -> None:
        self._own_folder = own_folder  # which a rank of a warm start learns only once it is forked
        self._numbers = itertools.count()

    def _places_for(self, path: str, *, may_be_seen: bool) -> Iterator[str]:
        """A hard link must be on the file's own file system. Failing our own folder, use the user's topmost there."""
        parents = Path(path).parents
        device = parents[0].stat().st_dev
        folders = [own_folder := self._own_folder()]
        for parent in reversed(parents if may_be_seen else parents[1:]):
            if (parent.stat().st_dev, parent.stat().st_uid) == (device, os.geteuid()) or parent == parents[0]:
                folders.append(str(parent / f"{BESIDE}-{os.path.basename(own_folder)}-{os.getpid()}"))
        for folder in folders:
            yield os.path.join(folder, f"{os.getpid()}-{next(self._numbers)}-{os.path.basename(path)[-200:]}.kept")

    def keep(self, path: str, *, may_be_seen: bool, by_copy: bool = False) -> str:
        """Returns where a file, a symbolic link or a whole folder is now too; or nothing, if that cannot be done.

        The folder that holds `path` is the last resort, and only if what is kept `may_be_seen`.
        """
        duplicate = shutil.copy2 if by_copy else os.link
        for place in self._places_for(path, may_be_seen=may_be_seen):
            try:
                os.makedirs(os.path.dirname(place), mode=0o700, exist_ok=True)
                if os.stat(os.path.dirname(place)).st_dev != os.lstat(path).st_dev and by_copy:
                    continue  # putting it back is to be a rename
                if os.path.isdir(path) and not os.path.islink(path):
                    shutil.copytree(path, place, symlinks=True, copy_function=duplicate)
                else:
                    duplicate(path, place, follow_symlinks=False)
                return place
            except OSError:
                discard(place)
        return ""

    def take_in(self, kept_beside: str, *, may_be_seen: bool) -> str:
        """Moves a file that was kept in plain sight to the shelf. Returns where it is, or nothing if it is gone."""
        place = self.keep(kept_beside, may_be_seen=may_be_seen)
        discard(kept_beside)
        return place


def keep_beside(path: str) -> str:
    place = unused_name(path, suffix=BESIDE)
    try:
        os.link(path, place)
    except OSError:
        return ""
    return place


def _attributes(path: str) -> dict[str, bytes]:
    try:
        return {name: os.getxattr(path, name) for name in os.listxattr(path)}
    except OSError:  # a file system that has none
        return {}


def renew(path: str, own_links: int) -> bool:
    """Puts an empty twin in a file's place, so that writing in place leaves our link to it alone.

    False if the result would differ from the original in more than its inode.
    """
    old = os.stat(path)
    if old.st_nlink != 1 + own_links or not os.access(path, os.W_OK):
        return False
    twin = unused_name(path, suffix=".ddplaunch-new")
    try:
        with open(twin, "x") as file:
            os.fchown(file.fileno(), old.st_uid, old.st_gid)
            os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
        if _attributes(twin) != _attributes(path):  # ACLs are among these
            return False
        os.replace(twin, path)
    except OSError:
        return False
    finally:
        discard(twin)
    return True


def put_back(kept: str, path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    os.replace(kept, path)
    discard(kept)  # renaming one link over another to the same file leaves both
