"""Lets a checkpoint write finish before the rank is stopped."""

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from . import pulse
from .link import Link
from .overwrites import OverwriteGuard

_SIGNAL_WAIT = 2.0


class Checkpoints:
    def __init__(self, link: Link, guard: OverwriteGuard) -> None:
        self._link, self._guard = link, guard
        self.forget()
        self._watch("torch.serialization", "save", lambda obj=None, f=None, *_, **__: f)
        self._watch("torch.distributed.checkpoint.state_dict_saver", "_save_state_dict", _checkpoint_folder)
        self._watch("safetensors.torch", "save_file", lambda tensors=None, filename=None, *_, **__: filename)

    def forget(self) -> None:
        self._writes: list[int] = []  # a thread's id for each

    def _watch(self, module_name: str, function: str, target: Callable[..., object]) -> None:
        def before(*args: Any, **kwargs: Any) -> None:
            if self._link.channel and not _is_pickling_a_tensor():
                self._begin(target(*args, **kwargs))

        self._link.on_import(module_name, lambda module: self._link.wrap(module, function, before, self._end))

    def _begin(self, target: object) -> None:
        values = self._link.pulse.values
        self._guard.before_save(target)
        # Announce, then look: the supervisor does the reverse, so one of us always sees the other.
        values[pulse.SAVING] = len(self._writes) + 1
        if values[pulse.SIGNAL_COMING] and threading.get_ident() not in self._writes:
            values[pulse.SAVING] = len(self._writes)
            deadline = time.monotonic() + _SIGNAL_WAIT
            while values[pulse.SIGNAL_COMING] and time.monotonic() < deadline:
                time.sleep(0.005)
        self._writes.append(threading.get_ident())
        values[pulse.SAVING] = len(self._writes)

    def _end(self, *_: Any, **__: Any) -> None:
        if threading.get_ident() in self._writes and not _is_pickling_a_tensor():
            self._writes.remove(threading.get_ident())
            values = self._link.pulse.values
            values[pulse.SAVED_AT], values[pulse.SAVING] = time.monotonic(), len(self._writes)
            values[pulse.OWN_WORK] += 1


def _checkpoint_folder(state_dict: Any = None, storage_writer: Any = None, *_: Any, **__: Any) -> object:
    folder = getattr(storage_writer, "path", None)
    return folder and os.path.join(folder, ".metadata")


def _is_pickling_a_tensor() -> bool:
    """torch pickles a storage by saving it to memory, as every object collective does."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "wrapper":
        frame = frame.f_back
    return bool(frame.f_back and frame.f_back.f_code.co_name == "__reduce__")
