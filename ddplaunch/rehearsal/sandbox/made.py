"""The files and folders that a rehearsal has made outside its overlay, and whether anyone else has written them since.

The guard hears of a write before it happens, and inotify tells when the writer has closed the file. From then on the
file's size and time must stay as they are. A close or a rename that the guard did not announce is somebody else's.
"""

import contextlib
import os
import stat
import struct
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from ...reaper import linux, tree
from . import libc
from .files import State, is_a_folder, state_of

_IN_CLOSE_WRITE, _IN_MOVED_TO, _IN_EXCL_UNLINK = 0x8, 0x80, 0x4000000
_EVENT = struct.Struct("iIII")
_CALL_TIME = 1.0  # seconds after which a call that was let through has surely been made


def _open_for_writing(paths: Collection[str], pids: Iterable[int]) -> set[str]:
    found = set()
    for pid in pids:
        for fd, path in linux.open_files(pid).items():
            if path in paths and linux.position_and_flags(pid, fd)[1] & (os.O_WRONLY | os.O_RDWR):
                found.add(path)
    return found


def _mapped(paths: Collection[str], pids: Iterable[int]) -> set[str]:
    maps = "".join(linux.read_text(f"/proc/{pid}/maps") for pid in pids) if paths else ""
    return {line[line.find("/") :] for line in maps.splitlines() if " rw-s " in line}.intersection(paths)


@dataclass
class _File:
    made_at: float = field(default_factory=time.time)
    used_at: float = 0.0
    state: State | None = None  # None while the rehearsal may be changing the file
    closes: int = 0  # closes that the guard announced, and inotify has not yet reported
    renames: int = 0  # renames to this name that are awaited in the same way
    opener: int = 0  # the thread that last opened the file
    is_shared: bool = False


class Made:
    """The paths that the rehearsal owns. Only the conductor's thread enters it, and must call `settle` regularly."""

    def __init__(self, write_down: Callable[[str], None]) -> None:
        self.files: dict[str, _File] = {}
        self.folders: set[str] = set()
        self._removed_folders: dict[str, int] = {}  # the user's empty folders that were removed -> their modes
        self._write_down = write_down
        self._recent: set[str] = set()
        self._watched: dict[int, str] = {}
        self.events: int | None = None
        with contextlib.suppress(OSError):  # a user has only 128 inotify instances; with none, sizes and times must do
            self.events = libc.call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)

    def owns(self, path: str) -> bool:
        file = self.files.get(path)
        return file is not None and not file.is_shared and file.state in (None, state_of(path))

    # ---- Calls that are about to be made

    def using(self, path: str, *, opener: int = 0) -> None:
        file = self.files[path]
        if file.state:
            file.closes = 0
        file.state, file.used_at = None, time.monotonic()
        if opener:
            file.closes, file.opener = file.closes + 1, opener
        self._recent.add(path)
        if self.events is not None:
            with contextlib.suppress(OSError):
                folder, mask = os.path.dirname(path), _IN_CLOSE_WRITE | _IN_MOVED_TO | _IN_EXCL_UNLINK
                self._watched[libc.call("inotify_add_watch", self.events, folder, mask)] = folder

    def making(self, path: str, *, opener: int = 0) -> None:
        earlier, self.files[path] = self.files.get(path), _File()
        if earlier is None:
            self._write_down(path)
        elif earlier.state is None:  # another rank is making the same file
            self.files[path].closes, self.files[path].renames = earlier.closes, earlier.renames
        self.using(path, opener=opener)

    def making_folder(self, path: str) -> None:
        if path not in self._removed_folders:
            self.folders.add(path)
            self._write_down(path)

    def removing_folder(self, path: str) -> None:
        if path not in self.folders:
            self._removed_folders.setdefault(path, stat.S_IMODE(os.lstat(path).st_mode))

    def moving(self, old: str, new: str, *, is_in_a_folder: bool) -> None:
        """Note a rename. inotify has no event for the files in a folder that is renamed, so none is awaited."""
        self.making(new)
        if not is_in_a_folder:
            self.files[new].renames += 1
        if self.owns(old):
            self.using(old)
            self.files[new].closes += self.files[old].closes
            self.files[old].closes = 0

    def linking(self, old: str, new: str) -> None:
        self.making(new)
        if self.owns(old):
            self.files[new] = self.files[old]

    # ---- What has come of those calls

    def read_events(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self.events is not None:
                data, at = os.read(self.events, 1 << 16), 0
                while at < len(data):
                    watch, mask, _, length = _EVENT.unpack_from(data, at)
                    at += _EVENT.size + length
                    name = os.fsdecode(data[at - length : at].rstrip(b"\0"))
                    self._saw(os.path.join(self._watched.get(watch, ""), name), mask)

    def _saw(self, path: str, mask: int) -> None:
        if (file := self.files.get(path)) is None:
            return
        if mask & _IN_CLOSE_WRITE:
            file.closes -= 1
            file.is_shared |= not file.closes and bool(_open_for_writing([path], [file.opener]))
        else:
            file.renames -= 1
        file.is_shared |= file.closes < 0 or file.renames < 0
        if not (file.closes or file.renames or file.state):
            file.state = state_of(path)

    def settle(self, *, is_run_over: bool = False) -> None:
        """Record the state of files whose event never came: a call may have failed, and inotify merges like events."""
        latest = time.monotonic() - (0 if is_run_over else _CALL_TIME)
        due = {path for path in self._recent if self.files[path].used_at <= latest}
        if unsure := {path for path in due if self.files[path].closes > 0 and not is_run_over}:
            pids = [process.pid for process in tree.descendants(os.getpid())]
            due -= _open_for_writing(unsure, pids)
            due -= _mapped(unsure & due, pids)
        self.read_events()
        self._recent -= due
        for path in due:
            file = self.files[path]
            file.state, file.renames = file.state or state_of(path), 0
            if not os.path.lexists(path):
                del self.files[path]

    # ---- Between runs, and at the end

    def remove_all_but(self, kept: Collection[str]) -> None:
        self.settle(is_run_over=True)
        doomed = {path for path in self.files if path not in kept}
        for folder in filter(is_a_folder, sorted(self.folders.difference(kept))):
            with contextlib.suppress(OSError):  # the copy of a read-only tree is read-only too
                if (mode := os.stat(folder).st_mode) & stat.S_IRWXU != stat.S_IRWXU:
                    os.chmod(folder, mode | stat.S_IRWXU)
        if doomed:
            doomed -= _open_for_writing(doomed, (int(name) for name in os.listdir("/proc") if name.isdigit()))
        for path in doomed:
            with contextlib.suppress(OSError):
                if self.owns(path):
                    os.unlink(path)
        for folder in sorted(self.folders.difference(kept), reverse=True):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        for folder, mode in sorted(self._removed_folders.items()):
            with contextlib.suppress(OSError):
                os.mkdir(folder, mode)
        self.files = {path: file for path, file in self.files.items() if os.path.lexists(path)}
        self.folders = set(filter(is_a_folder, self.folders))
