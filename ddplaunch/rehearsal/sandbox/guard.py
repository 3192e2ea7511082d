"""Decides each held call: a rehearsal may make files and change those, and no others."""

import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .calls import HeldCall
from .files import is_a_folder, paths_under
from .made import Made
from .places import Places

_SQLITE = b"SQLite format 3\0"
_LOCK_ENDINGS = (".lock", ".lck", "/lock", "/LOCK")
_WORTH_MEASURING = 1 << 26


@dataclass
class Refusal:
    path: str
    verb: str
    is_too_large: bool = False  # the file is too large for the overlay, which would copy it
    is_shared: bool = False  # the rehearsal had made it, and another process has written it since


class _Denied(Exception):
    """The call fails with this error number. With a refusal, the rehearsal is over."""

    def __init__(self, number: int, refusal: Refusal | None = None) -> None:
        self.number, self.refusal = number, refusal


def _tree(path: str) -> Iterator[str]:
    yield path
    if is_a_folder(path):
        yield from paths_under(path)


def _is_a_database(path: str) -> bool:
    database = path.removesuffix("-wal").removesuffix("-shm")
    if not (os.path.isfile(database) and os.access(database, os.R_OK)):
        return False
    with open(database, "rb") as file:
        return file.read(len(_SQLITE)) == _SQLITE


class SyscallGuard:
    """Judges a sandbox's held calls, and tells `Made` of the allowed ones. Only the conductor's thread enters it."""

    def __init__(self, places: Places, made: Made, own_folder: str, refuse: Callable[[Refusal, int], None]) -> None:
        """`refuse` is called with the refusal and the refused thread's id, while that thread is still in its call."""
        self._places, self._made, self._own_folder, self._refuse = places, made, own_folder, refuse
        self._locks: set[str] = set()  # lock files that were empty when first seen
        self.read_only_databases: list[str] = []

    def judge(self, call: HeldCall) -> int | None:
        """Return the call's error number, 0 if it may go on, or None if it is to succeed without being made."""
        self._made.read_events()
        try:
            match call.action, call.paths:
                case "open", [path]:
                    self._open(path, call.flags, call.thread)
                case "rename", [old, new]:
                    self._rename(old, new)
                case "link", [old, new]:
                    self._link(old, new)
                case "mkdir", [path] if self._is_new(path):
                    self._made.making_folder(path)
                case "make", [path] if self._is_new(path):
                    self._made.making(path)
                case "remove", [path] if is_a_folder(path):
                    self._remove_folder(path)
                case "change", [path] if is_a_folder(path) and not (self._is_free(path) or path in self._made.folders):
                    return None  # `copytree` and `tar` set the mode of the folder that they fill, which is no stop
                case "remove" | "change", [path] if not self._is_free(path):
                    self._use(path, call.action)
        except _Denied as denial:
            if denial.refusal:
                self._refuse(denial.refusal, call.thread)
            return denial.number
        return 0

    def _is_free(self, path: str) -> bool:
        """Whether a path is unguarded. Bytecode is, except where it would keep a made folder from being removed."""
        source, is_bytecode, _ = (path + "/").partition("/__pycache__/")
        return self._places.is_free(path) or (bool(is_bytecode) and source not in self._made.folders)

    def _is_new(self, path: str) -> bool:
        """Whether a call would create something at this path that must be noted."""
        if self._is_free(path) or os.path.lexists(path) or not os.access(os.path.dirname(path), os.W_OK):
            return False
        self._spare_git(path)
        return True

    def _spare_git(self, path: str) -> None:
        """Deny writes to an existing .git without stopping the run: `git diff` then leaves the index, and goes on."""
        repository, is_gits, _ = path.partition("/.git/")
        if is_gits and f"{repository}/.git" not in self._made.folders:
            raise _Denied(errno.EROFS)

    def _is_guarded(self, path: str) -> bool:
        try:
            status = os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        if path.endswith(_LOCK_ENDINGS) and not status.st_size:
            self._locks.add(path)
        is_exempt = path in self._locks or "/__pycache__/" in path or self._places.is_in_dataset_cache(path)
        is_a_file = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
        return is_a_file and not is_exempt and not self._made.owns(path)

    def _check(self, path: str, verb: str) -> None:
        if self._is_guarded(path):
            self._spare_git(path)
            raise _Denied(errno.EROFS, Refusal(path, verb, is_shared=path in self._made.files))

    def _use(self, path: str, verb: str, *, opener: int = 0) -> None:
        self._check(path, verb)
        if self._made.owns(path):
            self._made.using(path, opener=opener)

    def _open(self, path: str, flags: int, thread: int) -> None:
        writes = bool(flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC))
        if self._is_free(path):
            if writes and not flags & os.O_TRUNC and self._places.is_overlaid(path):
                self._check_room(path)
        elif flags & os.O_CREAT and self._is_new(path):
            self._made.making(path, opener=thread if writes else 0)
        elif writes and not flags & os.O_EXCL and not os.path.islink(path):  # with those the call fails by itself
            if self._is_guarded(path) and not os.access(path, os.W_OK):
                raise _Denied(errno.EACCES)
            if self._is_guarded(path) and flags & os.O_NOFOLLOW and not flags & os.O_TRUNC and _is_a_database(path):
                self.read_only_databases.append(path)
                raise _Denied(errno.EACCES)  # SQLite, whose flags these are, then opens it for reading
            self._use(path, "overwrite" if flags & os.O_TRUNC else "write to", opener=thread)

    def _check_room(self, path: str) -> None:
        size = os.path.getsize(path) if os.path.isfile(path) else 0
        copy = Path(self._own_folder, "upper", os.path.relpath(path, self._places.overlay))
        if size > _WORTH_MEASURING and not copy.exists() and size > shutil.disk_usage(self._own_folder).free / 2:
            raise _Denied(errno.EROFS, Refusal(path, "write to", is_too_large=True))

    def _remove_folder(self, path: str) -> None:
        if not self._is_free(path):
            self._made.removing_folder(path)

    def _link(self, old: str, new: str) -> None:
        """Guard a hard link, since a real file could be written through its second name."""
        if self._places.is_overlaid(old) or self._places.is_overlaid(new):
            return  # the kernel links nothing into an overlay, or out of it
        if not self._is_free(old):
            self._check(old, "link to")
        if self._is_new(new):
            self._made.linking(old, new)

    def _rename(self, old: str, new: str) -> None:
        if self._places.is_overlaid(old) or self._places.is_overlaid(new) or not os.path.lexists(old):
            return
        for top, verb in ((old, "rename"), (new, "overwrite")):
            if not self._is_free(top):
                for path in _tree(top):
                    self._check(path, verb)
        is_noted = self._is_new(new) or (os.path.lexists(new) and not self._is_free(new))
        for path in _tree(old):
            target = new + path.removeprefix(old)
            if is_a_folder(path):
                self._remove_folder(path)
                if is_noted and not os.path.lexists(target):
                    self._made.making_folder(target)
            elif is_noted:
                self._made.moving(path, target, is_in_a_folder=path != old)
