"""Protects the job's checkpoints from non-finite weights.

A lost job is stopped before the write. One that may go on gets a copy of the checkpoint beside it. The guard moves and
removes nothing but its own copies.
"""

import contextlib
import os
import shutil
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from ..nan.records import Act, Content
from ..nan.watch import NanWatch
from ..nan.writes import Fate, Writes
from ..probe.connection import Connection
from .formats import files_at, identity_of, is_checkpoint, unused_name
from .records import CopyLeft, FolderMadeAfterNan, WeightsRecovered, WrittenAfterNan

_KEPT_NAME = ("before-nan-", ".kept")
_MOST_COPIES = 64
_SMALLEST_SHARE = 1 / 64  # of the weights' size; a smaller file is no shard of them, but a cache or a prediction


@dataclass
class SaveCall:  # one call of a saver, such as `torch.save`
    path: str  # as the script gave it, made absolute; empty for a save to memory
    line: tuple[str, int]  # the file and line that called the saver
    is_direct: bool  # that caller is the user's own code
    is_distributed: bool = False  # no rank writes before all have joined in
    is_opened: bool = False  # the script opened the file, so what it held is gone already


class Guard:
    """Hears of file operations in advance, on any thread. Only the training thread is stopped; others leave copies."""

    def __init__(self, connection: Connection, nan: NanWatch, writes: Writes) -> None:
        self._connection, self._nan, self._writes = connection, nan, writes
        self._inside = threading.local()
        self._last_paths: dict[tuple[str, int], str] = {}  # the latest path for each line that saved the weights
        # These cover the time since the weights became non-finite:
        self._worthless: set[str] = set()  # files written from non-finite weights
        self._finite: set[str] = set()  # files of saves whose own tensors were finite
        self._new_folders: set[str] = set()
        # These outlast a recovery, such as a sweep's next trial:
        self._copies: dict[str, str] = {}  # by the checkpoint's path
        self._non_finite: set[tuple[int, ...]] = set()  # the identities of worthless files

    @property
    def is_watching(self) -> bool:
        return self._nan.may_be_non_finite and (self._writes.is_holding or not getattr(self._inside, "depth", 0))

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """Ignore this thread's file operations: they are our own, or belong to a save that has been let through."""
        self._inside.depth = getattr(self._inside, "depth", 0) + 1
        try:
            yield
        finally:
            self._inside.depth -= 1

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with self.unwatched(), contextlib.suppress(OSError):  # the script's own call will raise the same error
            yield

    def _fate(self) -> Fate:
        """Judge while watching again: the scan takes a while, and a signal handler may remove a file meanwhile."""
        depth, self._inside.depth = getattr(self._inside, "depth", 0), 0
        try:
            return self._writes.fate()
        finally:
            self._inside.depth = depth

    def weights_recovered(self) -> None:
        self._non_finite.update(tuple(identity_of(file)) for file in list(self._worthless))
        self._worthless, self._finite, self._new_folders = set(), set(), set()
        self._connection.send(WeightsRecovered(""))

    # ---- Saves

    def saving(self, save: SaveCall, saved: object) -> Content | None:
        """Call this before a save. It returns what the save holds of the weights, or never returns if the job stops."""
        content = self._writes.content_of(saved, is_distributed=save.is_distributed)
        with self.working():
            if content == "non_finite":
                self._saving_non_finite(save, saved)
            elif self._nan.has_non_finite_weights and save.path and content:
                self._note_finite(os.path.realpath(save.path))
            elif self._nan.has_non_finite_weights and save.path and not save.is_opened:
                self.writing(os.path.realpath(save.path))
        if content:
            self._last_paths[save.line] = save.path
        return content

    def _saving_non_finite(self, save: SaveCall, saved: object) -> None:
        path = os.path.realpath(save.path) if save.path else ""
        replaces = not save.is_opened and self._is_worth_keeping(path)
        is_a_dump = save.is_direct and save.line not in self._last_paths and not replaces
        # Stopping this rank must not leave its old shard among its peers' new ones.
        is_safe = save.is_distributed or not self._writes.may_be_a_shard(saved) or self._has_a_name_of_its_own(save)
        if is_safe and not is_a_dump and self._fate() is Fate.LOST:
            self._writes.stop("opened" if save.is_opened else "save", save.path, is_distributed=save.is_distributed)
        if replaces:
            self._leave_copy(path)
        self._writes.note_saved()
        self._note_written(path)

    def _has_a_name_of_its_own(self, save: SaveCall) -> bool:
        """Whether this save's file is new, and is not one that the script will rename over an earlier one."""
        is_in_new_folder = os.path.dirname(os.path.realpath(save.path)) in self._new_folders
        earlier = self._last_paths.get(save.line, "")
        return bool(save.path) and not os.path.exists(save.path) and (is_in_new_folder or os.path.exists(earlier))

    # ---- Other file operations. Call these while `working`.

    def writing(self, path: str) -> None:
        self._harming(path, "overwrite")
        self._note_written(path)

    def renaming(self, source: str, target: str) -> None:
        if source in self._finite:
            self._note_finite(target)
            return
        self._harming(target, "overwrite")
        self._harming(source, "rename")
        for file in files_at(source):
            if file in self._worthless:
                self._note_written(target + file.removeprefix(source))
            else:
                self._worthless.discard(target + file.removeprefix(source))

    def removing(self, path: str) -> None:
        self._harming(path, "remove")

    def removing_empty_folder(self, folder: str) -> None:
        """The script has emptied it file by file, and our copies must not make this call fail."""
        for path, copy in list(self._copies.items()):
            if os.path.dirname(copy) == folder and os.path.exists(copy):
                self._copies[path] = unused_name(f"{folder}-{os.path.basename(path)}", *_KEPT_NAME)
                os.rename(copy, self._copies[path])
                self._connection.send(CopyLeft(path, self._copies[path]))

    def making_folder(self, path: str) -> None:
        self._nan.glance()
        if self._nan.has_non_finite_weights and not os.path.lexists(path):
            self._new_folders.add(path)
            self._connection.send(FolderMadeAfterNan(path))

    def _note_finite(self, path: str) -> None:
        self._finite.add(path)
        self._worthless.discard(path)

    def _note_written(self, path: str) -> None:
        if path and self._nan.has_non_finite_weights:  # the look just now may have found the weights restored
            self._finite.discard(path)
            self._worthless.add(path)
            self._connection.send(WrittenAfterNan(path))

    def _is_worth_keeping(self, path: str) -> bool:
        if not path or path in self._worthless or os.path.islink(path):
            return False
        files = (file for file in files_at(path) if file not in self._worthless)
        return any(is_checkpoint(file) and tuple(identity_of(file)) not in self._non_finite for file in files)

    def _harming(self, path: str, act: Act) -> None:
        if not self._is_worth_keeping(path) or (fate := self._fate()) is Fate.SOUND:
            return
        if fate is Fate.LOST and (os.path.isdir(path) or not self._writes.may_be_a_shard(None)):
            self._writes.stop(act, path)
        if act != "rename":
            self._leave_copy(path)

    # ---- Copies

    def _leave_copy(self, path: str) -> None:
        size = sum(map(os.path.getsize, files_at(path)))
        is_at_limit = path not in self._copies and len(self._copies) >= _MOST_COPIES
        if size < self._nan.weights.size() * _SMALLEST_SHARE or is_at_limit:
            return
        folder, name = os.path.split(path)
        partial = os.path.join(folder, f".{name[-200:]}.ddplaunch-copying")
        try:
            os.mkdir(partial)  # of the ranks that write one checkpoint, the first copies it
        except FileExistsError:
            return
        try:
            peers_copy = identity_of(os.path.join(folder, name[-200:].join(_KEPT_NAME)))
            if not peers_copy or peers_copy[:2] != identity_of(path)[:2]:
                self._copy(path, os.path.join(partial, "copy"), size)
        except OSError:
            self._connection.send(CopyLeft(path, ""))
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _copy(self, path: str, partial: str, size: int) -> None:
        if shutil.disk_usage(path).free < 2 * size:  # the script's own save must still fit
            raise OSError("no room")
        if os.path.isdir(path):
            shutil.copytree(path, partial, symlinks=True)
            shutil.rmtree(self._copies.get(path, ""), ignore_errors=True)
        else:
            shutil.copy2(path, partial)
        copy = self._copies.get(path) or unused_name(path, *_KEPT_NAME)
        os.replace(partial, copy)
        self._copies[path] = copy
        self._connection.send(CopyLeft(path, copy))
