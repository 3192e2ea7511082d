"""Lets a checkpoint write finish before the rank is stopped."""

import io
import os
import threading
from time import monotonic, sleep
from typing import Any

from ..protocol import counters
from ..protocol.probe import Saving
from .checkpoint_guard import CheckpointGuard
from .connection import Connection

_SIGNAL_WAIT = 2.0


class Saves:
    def __init__(self, connection: Connection, guard: CheckpointGuard) -> None:
        self._connection, self._guard = connection, guard
        self.forget()

    def forget(self) -> None:
        self._writes: list[int] = []  # a thread's id for each
        self._last_path = ""

    def torch_save_begins(self, obj: Any = None, f: Any = None, *_: Any, **__: Any) -> None:
        if not _is_pickling(obj, f):
            self._begin(obj, f)

    def torch_save_ends(self, obj: Any = None, f: Any = None, *_: Any, **__: Any) -> None:
        if not _is_pickling(obj, f):
            self.ends()

    def distributed_save_begins(self, state_dict: Any = None, storage_writer: Any = None, *_: Any, **__: Any) -> None:
        self._begin(state_dict, getattr(storage_writer, "path", None))

    def safetensors_save_begins(self, tensors: Any = None, filename: Any = None, *_: Any, **__: Any) -> None:
        self._begin(tensors, filename)

    def _begin(self, content: Any, target: Any) -> None:
        if not self._connection.channel:
            return
        name = getattr(target, "name", None) if isinstance(target, io.IOBase) else target
        path = os.path.abspath(os.fsdecode(name)) if isinstance(name, str | bytes | os.PathLike) else ""
        if self._connection.settings.on_nan == "stop":
            self._connection.safely(self._guard.before_save, content, path, is_open=name is not target)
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
        self._writes.append(threading.get_ident())
        values[counters.SAVING] = len(self._writes)

    def ends(self, *_: Any, **__: Any) -> None:
        if threading.get_ident() in self._writes:
            self._writes.remove(threading.get_ident())
            values = self._connection.page.values
            values[counters.SAVED_AT], values[counters.SAVING] = monotonic(), len(self._writes)
            values[counters.OWN_WORK] += 1


def _is_pickling(content: Any, target: Any) -> bool:
    """torch pickles a storage by saving it to memory, as every object collective does."""
    return isinstance(target, io.BytesIO) and type(content).__name__.endswith("Storage")
