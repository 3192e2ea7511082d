"""Under `--on-nan stop`, keeps trained weights that hold NaN off files that exist. It judges what is being saved."""

import contextlib
import functools
import os
import shutil
import sys
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any, BinaryIO

from ..protocol.nan_origin import GoodSave
from .nan_watch import NanWatch
from .weights import Weights

_NAN_EXIT_CODE = 65
_NOTICEABLE, _SHARE_FOR_CHECKS = 0.02, 0.01
_MOST_REMEMBERED = 1000

Install = Callable[[], Callable[[], None]]  # returns the call that undoes it


class CheckpointGuard:
    def __init__(self, nan: NanWatch, weights: Weights, guard_files: Install, guard_opening: Install) -> None:
        """The one hooks renaming and removing, the other `open`."""
        self._nan, self._weights = nan, weights
        self._guard_files, self._guard_opening = guard_files, functools.cache(guard_opening)
        self._unguard_files: Callable[[], None] | None = None
        self.forget()

    def forget(self) -> None:
        self._affordable_at = 0.0
        self.good_path = ""  # of the save under way, if that holds the trained weights and no NaN
        self._emptied: tuple[str, BinaryIO] | None = None  # a path, and what it held before the script opened it
        self._nan_files: set[str] = set()
        self._written: dict[str, int] = {}  # with the weights' mark at the time
        self._nan_save: tuple[str, int] | None = None  # the latest save's path and step, if it held NaN
        self._stand_down()

    def before_save(self, content: Any, path: str, *, is_open: bool) -> None:
        """`path` is empty for a save to memory. A file that the script has opened is empty already."""
        self.good_path = ""
        if self._is_another_models(path):
            return
        self._written[path] = self._weights.mark()
        if len(self._written) > _MOST_REMEMBERED:
            del self._written[next(iter(self._written))]
        if is_open and path:
            self._guard_opening()  # in time for the next save
        if not (is_open and self._emptied and self._emptied[0] == os.path.realpath(path)):
            self._judge(content, path, overwrites=not is_open and path not in self._nan_files and _holds_data(path))
            return
        (path, former), self._emptied = self._emptied, None
        with former:
            if parameters := self._weights.poisoned_in(content, may_be_hand_trained=True):
                with open(path, "r+b") as file:
                    shutil.copyfileobj(former, file)
                self._refuse(path, parameters)

    def after_save(self, save: GoodSave, *, has_failed: bool) -> None:
        self._nan.good_saves.written(save, is_good=save.path == self.good_path and not has_failed)

    def _is_another_models(self, path: str) -> bool:
        """A sweep may well replace an earlier trial's file, whatever has become of the present trial."""
        is_known = bool(path) and path in self._written and self._nan.is_suspicious
        return is_known and self._weights.is_nan_newer_than(self._written[path])

    def _judge(self, content: Any, path: str, *, overwrites: bool) -> None:
        began = monotonic()
        if not self._nan.passes:
            return
        if not overwrites and began < self._affordable_at:
            self._nan.saved(path, holds_nan=None)
            return
        parameters = self._weights.poisoned_in(content, may_be_hand_trained=self._nan.is_suspicious)
        self.good_path = path if not parameters and self._weights.are_all_in(content) else ""
        # A script that saves something new in every step must not be slowed by looking at a large model.
        cost = monotonic() - began
        self._affordable_at = began + cost / _SHARE_FOR_CHECKS if cost > _NOTICEABLE and not parameters else 0.0
        if parameters and overwrites and not self._holds_nan_already(path):
            self._refuse(path, parameters)
        elif parameters:
            # A new file may be a dump for debugging, so it is written. But a rename or a rotation may follow.
            self._nan.saw_in_save(parameters)
            self._nan.saved(path, holds_nan=True)
            self._nan_files.add(path)
            self._nan_save = path, self._nan.passes
            self._unguard_files = self._unguard_files or self._guard_files()
            if not path:
                self._guard_opening()
        else:
            self._nan_files.discard(path)
            self._nan.saved(path, holds_nan=False)
            if self._nan_save and self._weights.is_checkpoint(content):  # and not a scheduler's state, say
                self._stand_down()

    def _holds_nan_already(self, path: str) -> bool:
        """An earlier run's dump, or its diverged trial."""
        try:
            former = sys.modules["torch"].load(path, map_location="cpu", weights_only=True, mmap=True)
        except Exception:  # not a file that can be read without running code
            return False
        return bool(self._weights.poisoned_in(former, may_be_hand_trained=True))

    def _stand_down(self) -> None:
        if self._unguard_files:
            self._unguard_files()
        self._unguard_files = self._nan_save = None

    def renaming(self, src: Any = None, dst: Any = None, **_: Any) -> None:
        source = path_of(src)
        is_nan = any(path == source or path.startswith(source + os.sep) for path in self._nan_files if source)
        if is_nan or (self._nan_save and not self._nan_save[0]):
            self._protect(path_of(dst), _holds_data if is_nan else _is_checkpoint)
        if is_nan:
            self._nan_files.add(path_of(dst))
            self._nan.saved(source, holds_nan=False)
            self._nan.saved(path_of(dst), holds_nan=True)

    def removing(self, path: Any = None, *_: Any, **__: Any) -> None:
        """Only beside the new file, where it is a rotation. Anywhere else the script is merely cleaning up."""
        folder, saved = os.path.dirname(path_of(path)), self._nan_save[0] if self._nan_save else ""
        if folder in (os.path.dirname(saved), os.path.dirname(os.path.dirname(saved))) or not saved:
            self._protect(path_of(path), _is_checkpoint)
        if path_of(path) in self._nan_files:
            self._nan.saved(path_of(path), holds_nan=False)

    def opening(self, file: Any = None, mode: str = "r", *_: Any, **__: Any) -> None:
        if not (isinstance(mode, str) and "w" in mode and "b" in mode and self._nan.passes):
            return
        path = path_of(file)
        if self._nan_save and not self._nan_save[0]:
            self._protect(path, _is_checkpoint)
        is_at_risk = path not in self._nan_files and _is_checkpoint(path) and not self._is_another_models(path)
        if is_at_risk and self._weights.look().poisoned and not self._holds_nan_already(path):
            self._hold_on_to(os.path.realpath(path))

    def _hold_on_to(self, path: str) -> None:
        """What will be written is not known yet. So the script empties a new file, and we keep the old one open."""
        if self._emptied:
            self._emptied[1].close()
        with contextlib.suppress(OSError):
            former = open(path, "rb")  # noqa: SIM115
            os.unlink(path)
            self._emptied = path, former

    def _protect(self, path: str, is_valuable: Callable[[str], bool]) -> None:
        if not self._nan_save or self._nan_save[1] != self._nan.passes or not threading.main_thread().is_alive():
            self._stand_down()
            return
        holds_nan = any(saved == path or saved.startswith(path + os.sep) for saved in self._nan_files)
        is_at_risk = path and not holds_nan and is_valuable(path) and not self._is_another_models(path)
        # The weights are looked at again, because the script may have rolled back since.
        if is_at_risk and (parameters := self._weights.look().poisoned) and not self._holds_nan_already(path):
            self._refuse(path, parameters)

    def _refuse(self, path: str, parameters: list[str]) -> None:
        self._nan.saw_in_save(parameters, spared_file=path)
        raise SystemExit(_NAN_EXIT_CODE)


def path_of(name: Any) -> str:
    return os.path.abspath(os.fsdecode(name)) if isinstance(name, str | bytes | os.PathLike) else ""


def _holds_data(path: str) -> bool:
    if os.path.isdir(path):  # a distributed checkpoint, whose last file this is
        return os.path.exists(os.path.join(path, ".metadata"))
    return os.path.isfile(path) and os.path.getsize(path) > 0


def _is_checkpoint(path: str) -> bool:
    """torch's zip format or its older pickle, safetensors, or a folder with one of those."""
    if os.path.isdir(path):
        files = [entry.path for entry in os.scandir(path) if entry.is_file()]
        return _holds_data(path) or any(map(_is_checkpoint, files[:100]))
    start = b""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                start = file.read(2048)
    is_zip = start[:4] == b"PK\x03\x04" and b"data.pkl" in start
    return is_zip or (start[:1] == b"\x80" and b"torch" in start) or start[8:10] == b'{"'
