"""Finds out what the kernel offers here, by trying it in a fork, and where the sandbox's own folder can lie."""

import contextlib
import itertools
import os
import select
import signal
import socket
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...checkpoints.formats import is_within
from ...errors import LaunchError
from ...runs.remains import PREFIX, remove_tree
from . import entry, mounts
from .calls import HeldCall, SeccompListener

_LONGEST_PARENT = 48  # multiprocessing puts sockets into TMPDIR, and their paths have room for about a hundred bytes
_WITHOUT_OVERLAYS = ("lustre", "gpfs", "panfs")
_MOST_ENTRIES = 5000
_TRIAL_LIMIT = 10.0


@dataclass
class Means:
    folder: str
    has_overlay: bool
    has_guard: bool


def _entries_of(folder: str) -> Iterator[os.DirEntry[str]]:
    """Yield the entries under a folder, breadth first. Hidden folders are not entered."""
    folders = [folder]
    for parent in folders:
        with contextlib.suppress(OSError), os.scandir(parent) as entries:
            for found in entries:
                if found.is_dir(follow_symlinks=False) and not found.name.startswith("."):
                    folders.append(found.path)
                yield found


def _has_other_owners(folder: str) -> bool:
    """In a user namespace, an overlay cannot copy up what has another user or group, as in a team's folder."""
    for found in itertools.islice(_entries_of(folder), _MOST_ENTRIES):
        with contextlib.suppress(OSError):
            status = found.stat(follow_symlinks=False)
            is_foreign = (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())
            if is_foreign and not found.is_symlink() and os.access(found.path, os.W_OK):
                return True
    return False


def _may_have_overlay(folder: str) -> bool:
    try:
        table = mounts.mounted()
    except OSError:
        return False
    own = max((point for point in table if is_within(folder, point)), key=len, default="")
    has_mount_below = any(point != folder and is_within(point, folder) for point in table)
    if has_mount_below or table.get(own) in _WITHOUT_OVERLAYS or not os.access(folder, os.W_OK):
        return False
    return _succeeds(mounts.unshare_as_root) or not _has_other_owners(folder)


def _succeeds(trial: Callable[[], object], meanwhile: Callable[[], bool] = lambda: True) -> bool:
    if not (pid := os.fork()):
        try:
            trial()
            os._exit(0)
        finally:
            os._exit(1)
    is_served = False
    try:
        with contextlib.suppress(OSError):
            is_served = meanwhile()
    finally:
        if not is_served:
            os.kill(pid, signal.SIGKILL)
    return os.waitpid(pid, 0)[1] == 0 and is_served


def _overlay_works(folder: str, *, seals: bool) -> bool:
    def trial() -> None:
        upper, work = (tempfile.mkdtemp(dir=folder) for _ in range(2))
        mounts.enter_overlay(upper, work, [folder])
        if seals:
            mounts.seal([folder])
        os.rmdir(tempfile.mkdtemp(dir="."))

    return _succeeds(trial)


def _guard_works(folder: str) -> bool:
    """Try the guard from end to end: the listener must be able to read a call's path, and to let the call go on."""
    path, address = os.path.join(folder, "trial"), os.path.join(folder, "trial-socket")

    def trial() -> None:
        try:
            entry.enter("", "", [], address)
        except OSError:
            door.sendto(b"failed", address)
            raise
        os.mkdir(path)

    def judge(call: HeldCall) -> int:
        return int(call.paths != [path])

    def serve() -> bool:
        for fd in socket.recv_fds(door, 16, 1)[1]:
            with open(fd, "rb", buffering=0):
                if is_held := bool(select.select([fd], [], [], _TRIAL_LIMIT)[0]):
                    SeccompListener(fd).answer_one(judge)
                return is_held
        return False

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as door:
        door.bind(address)
        door.settimeout(_TRIAL_LIMIT)
        return _succeeds(trial, serve)


def _new_folders() -> Iterator[str]:
    """Yield a new folder in each usable place, /var/tmp before /tmp: that is often memory, and checkpoints are big."""
    given = os.environ.get("TMPDIR", "")
    parents = [given] if os.path.isabs(given) else []
    for parent in dict.fromkeys(map(os.path.realpath, (*parents, "/var/tmp", "/tmp", "/dev/shm"))):
        if len(os.fsencode(parent)) <= _LONGEST_PARENT and os.access(parent, os.W_OK):
            with contextlib.suppress(OSError):
                yield tempfile.mkdtemp(prefix=PREFIX, dir=parent)


def find_means() -> Means:
    working_folder, folders = os.getcwd(), _new_folders()
    if (first := next(folders, None)) is None:
        raise LaunchError("no temporary folder can be written: tried $TMPDIR, /var/tmp, /tmp and /dev/shm")
    has_guard = _guard_works(first)
    if _may_have_overlay(working_folder):
        for folder in itertools.chain([first], folders):
            is_fit = not is_within(folder, working_folder) and not is_within(folder, "/dev/shm")
            if is_fit and _overlay_works(folder, seals=not has_guard):
                if folder != first:
                    remove_tree(first)
                return Means(folder, True, has_guard)
            if folder != first:
                remove_tree(folder)
    if has_guard:
        return Means(first, False, True)
    remove_tree(first)
    raise LaunchError(
        "a rehearsal cannot be kept from your files here: the kernel allows neither an overlay over this folder nor "
        "seccomp's user notification. To run it with no protection, in a copy of the project, add --no-sandbox"
    )
