"""Lets a checkpoint write finish before the rank is stopped."""

import errno
import io
import os
import threading
from time import monotonic, sleep
from typing import Any

from ..protocol import counters
from ..protocol.nan_origin import GoodSave
from ..protocol.observations import FailedSave, SaveCause
from ..protocol.probe import Saving
from ..protocol.samples import SavedFiles
from . import stacks
from .checkpoint_guard import CheckpointGuard, path_of
from .connection import Connection
from .resuming import Resuming
from .timeline import Timeline
from .variables import chain_of

_SIGNAL_WAIT = 2.0
_MOST_FILES = 8
_CAUSES: dict[int | None, SaveCause] = {errno.ENOSPC: "disk_full", errno.EDQUOT: "quota", errno.EFBIG: "size_limit"}


class Saves:
    def __init__(self, connection: Connection, guard: CheckpointGuard, timeline: Timeline, resuming: Resuming) -> None:
        self._resuming = resuming
        self._connection, self._guard, self._timeline = connection, guard, timeline
        self.forget()

    def forget(self) -> None:
        self._writes: list[int] = []  # a thread's id for each
        self._last_path = ""
        self._files = SavedFiles({}, {})
        self._began: dict[int, tuple[str, tuple[int, int] | None]] = {}  # by thread: the path, and its state before

    def torch_save_begins(self, obj: Any = None, f: Any = None, *_: Any, **__: Any) -> None:
        if not _is_pickling(obj, f):
            self._begin(obj, f)

    def torch_save_ends(self, obj: Any = None, f: Any = None, *_: Any, **__: Any) -> None:
        if not _is_pickling(obj, f):
            self.ends()

    def distributed_save_begins(self, state_dict: Any = None, storage_writer: Any = None, *_: Any, **__: Any) -> None:
        self._begin(state_dict, getattr(storage_writer, "path", None), is_distributed=True)

    def safetensors_save_begins(self, tensors: Any = None, filename: Any = None, *_: Any, **__: Any) -> None:
        self._begin(tensors, filename)

    def _begin(self, content: Any, target: Any, *, is_distributed: bool = False) -> None:
        if not self._connection.channel:
            return
        name = getattr(target, "name", None) if isinstance(target, io.IOBase) else target
        path = path_of(name)
        if self._connection.settings.on_nan == "stop":
            self._connection.safely(self._guard.before_save, content, path, is_open=name is not target)
        self._connection.safely(self._resuming.saving, path)
        is_shared_by_design = is_distributed or path == os.devnull or "a" in str(getattr(target, "mode", ""))
        if path and len(self._files.first_at) < _MOST_FILES and not is_shared_by_design:
            self._note_file(path)
        if path != self._last_path:
            self._last_path = path
            self._connection.send(Saving(path))
        # Announce, then look: the supervisor does the reverse, so one of us always sees the other.
        values = self._connection.page.values
        values[counters.SAVING] = len(self._writes) + 1
        is_emptied = bool(path) and name is not target  # so it is too late to leave the file whole
        if values[counters.SIGNAL_COMING] and threading.get_ident() not in self._writes and not is_emptied:
            values[counters.SAVING] = len(self._writes)
            deadline = monotonic() + _SIGNAL_WAIT
            while values[counters.SIGNAL_COMING] and monotonic() < deadline:
                sleep(0.005)
        self._began[threading.get_ident()] = path, None if is_emptied else _state_of(path)
        self._writes.append(threading.get_ident())
        self._timeline.saving(True)
        values[counters.SAVING] = len(self._writes)

    def _note_file(self, path: str) -> None:
        if path not in self._files.first_at:
            self._files.first_at[path] = int(self._connection.page.values[counters.UPDATES])
            self._files.frames.update({path: frame} if (frame := stacks.own_line()) else {})
            self._connection.send(self._files)

    def failed(self, error: BaseException, *_: Any, **__: Any) -> None:
        path, before = self._began.pop(threading.get_ident(), ("", None))
        if _state_of(path) not in (None, before) and threading.get_ident() in self._writes:
            self._guard.after_save(self._as_of_now(path), has_failed=True)
            step = int(self._connection.page.values[counters.BACKWARDS])
            self._connection.send(FailedSave(path, _why_it_failed(error, path), step))

    def ends(self, *_: Any, **__: Any) -> None:
        if threading.get_ident() in self._writes:
            self._writes.remove(threading.get_ident())
            self._timeline.saving(False)
            values = self._connection.page.values
            values[counters.SAVED_AT], values[counters.SAVING] = monotonic(), len(self._writes)
            values[counters.OWN_WORK] += 1
            if path := self._began.pop(threading.get_ident(), ("", None))[0]:
                self._guard.after_save(self._as_of_now(path), has_failed=False)

    def _as_of_now(self, path: str) -> GoodSave:
        values = self._connection.page.values
        return GoodSave(path, int(values[counters.BACKWARDS]), int(values[counters.UPDATES]))


def _is_pickling(content: Any, target: Any) -> bool:
    """torch pickles a storage by saving it to memory, as every object collective does."""
    return isinstance(target, io.BytesIO) and type(content).__name__.endswith("Storage")


def _state_of(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _why_it_failed(error: BaseException, path: str) -> SaveCause:
    for link in chain_of(error):
        if isinstance(link, OSError) and link.errno in _CAUSES:
            return _CAUSES[link.errno]
    # torch's own writer says only that it failed, so ask the file system.
    import tempfile

    try:
        with tempfile.TemporaryFile(dir=path if os.path.isdir(path) else os.path.dirname(path)) as trial:
            os.posix_fallocate(trial.fileno(), 0, 1 << 16)
            trial.truncate(os.path.getsize(path) + 1)  # which takes no room
    except OSError as refusal:
        return _CAUSES.get(refusal.errno, "exception")
    return "exception"
