"""Lets a checkpoint write finish before the rank is stopped, and keeps NaN weights off existing files."""

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from . import pulse
from .link import Link
from .nan import NanWatch

_NAN_EXIT_CODE = 65
_SIGNAL_WAIT = 2.0
_NOTICEABLE, _SHARE_FOR_CHECKS = 0.02, 0.01


class Checkpoints:
    def __init__(self, link: Link, nan: NanWatch) -> None:
        self._link, self._nan = link, nan
        self.forget()
        self._watch("torch.serialization", "save", lambda obj=None, f=None, *_, **__: f)
        self._watch("torch.distributed.checkpoint.state_dict_saver", "_save_state_dict", _checkpoint_folder)
        self._watch("safetensors.torch", "save_file", lambda tensors=None, filename=None, *_, **__: filename)

    def forget(self) -> None:
        self._writes: list[int] = []  # a thread's id for each
        self._checked_at_step = self._affordable_at = 0.0
        self._poisoned = False
        self._new_files: set[str] = set()

    def _watch(self, module_name: str, function: str, target: Callable[..., object]) -> None:
        def before(*args: Any, **kwargs: Any) -> None:
            if self._link.channel and not _is_pickling_a_tensor():
                self._begin(target(*args, **kwargs))

        self._link.on_import(module_name, lambda module: self._link.wrap(module, function, before, self._end))

    def _begin(self, target: object) -> None:
        values = self._link.pulse.values
        if self._link.settings.on_nan == "stop":
            self._guard(target)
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

    def _guard(self, target: object) -> None:
        step = self._link.pulse.values[pulse.BACKWARDS]
        began = time.monotonic()
        overwrites = isinstance(target, str | os.PathLike) and os.path.exists(target)
        if step != self._checked_at_step and not self._poisoned and (overwrites or began >= self._affordable_at):
            self._checked_at_step = step
            is_poisoned, cost = self._nan.check_weights(), time.monotonic() - began
            # A script that saves something new in every step must not be slowed by looking at a large model.
            self._affordable_at = began + cost / _SHARE_FOR_CHECKS if cost > _NOTICEABLE else 0.0
            if is_poisoned:
                self._poisoned = True
                # A write to a new file may be a dump for debugging, so it goes ahead. But it may also be the first
                # half of a rename or a rotation. Audit hooks are slow and permanent; this rank is about to stop.
                sys.addaudithook(self._audit)
        if self._poisoned:
            self._refuse_if_valuable(target)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        removes = event in ("os.remove", "shutil.rmtree") and "/dev/shm" not in str(args[0]) and not _is_cleaning_up()
        if removes or (event == "open" and args[2] & os.O_TRUNC):
            self._refuse_if_valuable(args[0])
        elif event == "os.rename":
            self._refuse_if_valuable(args[1])

    def _refuse_if_valuable(self, target: object) -> None:
        if not (self._poisoned and isinstance(target, str | bytes | os.PathLike)):
            return
        path = os.path.abspath(os.fsdecode(target))
        holds_data = os.listdir(path) if os.path.isdir(path) else os.path.isfile(path) and os.path.getsize(path)
        if not holds_data:
            self._new_files.add(path)
        elif path not in self._new_files and not path.endswith(".pyc"):
            self._nan.spared(path)
            raise SystemExit(_NAN_EXIT_CODE)


def _checkpoint_folder(state_dict: Any = None, storage_writer: Any = None, *_: Any, **__: Any) -> object:
    folder = getattr(storage_writer, "path", None)
    return folder and os.path.join(folder, ".metadata")


def _is_pickling_a_tensor() -> bool:
    """torch pickles a storage by saving it to memory, as every object collective does."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "wrapper":
        frame = frame.f_back
    return bool(frame.f_back and frame.f_back.f_code.co_name == "__reduce__")


def _is_cleaning_up() -> bool:
    return not threading.main_thread().is_alive()
