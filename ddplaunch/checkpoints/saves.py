"""The hooks on savers: the guard hears of a save first, a stop waits for it, and `torch.save` is made atomic."""

import io
import os
import sys
import threading
from dataclasses import dataclass, field
from functools import partial
from time import monotonic, sleep
from typing import Any

from ..nan.records import Content
from ..nan.watch import NanWatch
from ..nan.writes import Writes
from ..origins import OWN_FOLDER, is_user_file
from ..probe.patching import Hook
from ..probe.postmortem.failed_saves import why_it_failed
from ..probe.probe import Probe
from ..probe.shield import Callback, transparent
from ..probe.tensors.nested import storage_bytes_in
from ..probe.torch_api import targets
from ..protocol import counters, ring
from ..protocol.observations import FailedSave, SaveCause
from ..protocol.probe import Saving
from . import atomic
from .file_events import FileEvents, path_of
from .formats import identity_of, is_within
from .guard import Guard, SaveCall
from .records import Saved

_SIGNAL_WAIT = 2.0
_ASYNC_SAVE = "torch.distributed.checkpoint.state_dict_saver:async_save"


@dataclass
class _OpenSave:
    thread: int
    path: str  # empty for a save to memory
    content: Content | None  # None unless it holds trained weights
    identity_before: list[int]
    step: int
    update: int
    is_folder: bool
    is_atomic: bool  # the old file is whole, until it turns out that the save must write in place
    is_writing: bool = False  # torch's own nested saves pass through the same hook
    has_failed: bool = False
    began: float = field(default_factory=monotonic)


class Saves:
    """The hooks on savers, and the saves under way. Every thread that saves enters it."""

    def __init__(self, probe: Probe, nan: NanWatch) -> None:
        self._connection, self._shield, self._windows = probe.connection, probe.shield, probe.windows
        self._writes = Writes(probe, nan)
        self.guard = Guard(probe.connection, nan, self._writes)
        self.file_events = FileEvents(probe.shield, self.guard)
        nan.on_non_finite.append(self.file_events.listen)
        nan.on_late_nan.append(self.file_events.listen)
        nan.on_recovery.append(self.guard.weights_recovered)
        self._open: list[_OpenSave] = []
        self._announced = Saving("")
        self._staged: dict[str, Content | None] = {}  # what the latest `async_save` has handed to its thread

    def hooks(self) -> list[Hook]:
        why = "A stop waits for the write. Weights are looked at first, and a lost job is stopped"
        hook = partial(Hook, feature="saves", why=why, around=self._write, failed=self.failed, after=self.ends)
        atomically = f"{why}. Over an existing file, weights are saved atomically"
        return [
            hook("torch.serialization:save", why=atomically, before=self.torch_save_begins, after=self.torch_save_ends),
            hook(targets.DISTRIBUTED_SAVE, before=self.distributed_save_begins),
            hook("safetensors.torch:save_file", before=self.safetensors_save_begins),
            hook(targets.SCRIPT_MODULE_SAVE, before=self.script_module_save_begins),
            *(hook(target, before=self.lightning_save_begins, is_optional=True) for target in targets.LIGHTNING_SAVES),
            Hook(_ASYNC_SAVE, "saves", "Weights are looked at before they are staged", self.async_save_begins),
            *self._writes.hooks(),
        ]

    @property
    def _current(self) -> _OpenSave | None:  # this thread's innermost save
        return next((save for save in reversed(self._open) if save.thread == threading.get_ident()), None)

    # ---- Before a save

    def torch_save_begins(self, obj: Any = None, f: Any = None, *_: Any, **__: Any) -> None:
        if not _is_pickling(obj, f):
            self._begin(obj, f, may_replace=not isinstance(f, bytes))

    def distributed_save_begins(
        self, state_dict: Any = None, storage_writer: Any = None, *_: Any, use_collectives: bool = True, **__: Any
    ) -> None:
        self._begin(state_dict, getattr(storage_writer, "path", None), is_folder=True, is_distributed=use_collectives)

    def safetensors_save_begins(self, tensors: Any = None, filename: Any = None, *_: Any, **__: Any) -> None:
        self._begin(tensors, filename)

    def script_module_save_begins(self, module: Any = None, f: Any = None, *_: Any, **__: Any) -> None:
        self._begin(module, f)

    def lightning_save_begins(self, checkpoint: Any = None, filepath: Any = None, *_: Any, **__: Any) -> None:
        self._begin(checkpoint, None if "://" in str(filepath) else filepath)

    def async_save_begins(self, state_dict: Any = None, **options: Any) -> None:
        if self._connection.channel:
            path = path_of(getattr(options.get("storage_writer"), "path", options.get("checkpoint_id")))
            save = SaveCall(path, *_caller(), is_distributed=options.get("use_collectives", True))
            self._staged = {path: self.guard.saving(save, state_dict)}

    def _begin(
        self,
        saved: Any,
        target: Any,
        *,
        is_folder: bool = False,
        is_distributed: bool = False,
        may_replace: bool = False,
    ) -> None:
        if not self._connection.channel:
            return
        name = target if isinstance(target, str | bytes | os.PathLike) else getattr(target, "name", None)
        path, is_nested = path_of(name), self._current is not None
        is_opened = bool(path) and name is not target
        is_part = any(save.path and is_within(path, save.path) for save in self._open)
        is_appended = path == os.devnull or "a" in str(getattr(target, "mode", ""))
        content = None
        if path in self._staged and threading.current_thread() is not threading.main_thread():
            content = self._staged.pop(path)
        elif not (is_nested or is_part or is_appended):
            content = self._shield.safely(
                self.guard.saving, SaveCall(path, *_caller(), is_distributed, is_opened), saved
            )
        if path and not is_part:
            self._windows.on_save(path, not (is_folder or is_appended))
        before = [] if is_opened else identity_of(path)
        is_atomic = may_replace and bool(content and before)
        if path or not is_nested:
            self._announce(Saving(path, is_atomic))
        # Announce, then look: the supervisor does the reverse, so one of us always sees the other.
        values = self._connection.page.values
        values[counters.SAVING] = len(self._open) + 1
        if values[counters.SIGNAL_COMING] and not (is_nested or is_opened):
            values[counters.SAVING] = len(self._open)
            deadline = monotonic() + _SIGNAL_WAIT
            while values[counters.SIGNAL_COMING] and monotonic() < deadline:
                sleep(0.005)
        step, update = int(values[counters.BACKWARDS]), self._windows.updates
        if content and path and not values[counters.UPDATE_AFTER_FIRST_SAVE]:
            values[counters.UPDATE_AFTER_FIRST_SAVE] = update + 1
        self._open.append(_OpenSave(threading.get_ident(), path, content, before, step, update, is_folder, is_atomic))
        values[counters.SAVING] = len(self._open)

    def _announce(self, saving: Saving) -> None:
        if saving != self._announced:
            self._announced = saving
            self._connection.send(saving)

    # ---- The save itself

    @transparent
    def _write(self, original: Callback, /, *args: Any, **kwargs: Any) -> Any:
        save = self._current
        try:
            with self.guard.unwatched():
                if save and save.is_atomic and not save.is_writing:
                    save.is_writing = True
                    if self._save_atomically(save, original, *args, **kwargs):
                        return None
                    save.is_atomic = False
                    self._announce(Saving(save.path))
                return original(*args, **kwargs)
        finally:
            del args, kwargs  # a traceback keeps this frame, and must not keep the saved tensors alive

    @transparent
    def _save_atomically(
        self, save: _OpenSave, original: Callback, /, obj: Any, f: Any, *args: Any, **kwargs: Any
    ) -> bool:
        """Return False if the caller must still write the file, in place."""
        size = self._shield.safely(storage_bytes_in, obj) or 0
        with atomic.replacement_for(os.fspath(f), size, os.path.dirname(self._connection.settings.socket)) as new:
            if new is None:
                return False
            try:
                original(obj, new.alias, *args, **kwargs)
            except Exception as error:
                cause = why_it_failed(error, new.alias, os.path.dirname(os.path.realpath(save.path)))
                written = os.path.getsize(new.alias)
                if cause not in ("disk_full", "quota") or not atomic.fits_in_place(save.path, size - written):
                    self._tell_of_failure(save, cause)
                    raise
            else:
                new.commit()
                return True
        return False  # in the old version's room it may fit, as it would under torchrun

    # ---- After a save

    def failed(self, error: BaseException, *_: Any, **__: Any) -> None:
        if (save := self._current) is None or save.has_failed:
            return
        save.has_failed, is_folder = True, save.is_folder and os.path.isdir(save.path)
        if is_folder or identity_of(save.path) not in ([], save.identity_before):
            folder = save.path if is_folder else os.path.dirname(save.path)
            self._tell_of_failure(save, why_it_failed(error, save.path, folder))

    def _tell_of_failure(self, save: _OpenSave, cause: SaveCause) -> None:
        save.has_failed, step = True, int(self._connection.page.values[counters.BACKWARDS])
        self._connection.send(FailedSave(save.path, cause, step, is_whole=save.is_atomic))

    def torch_save_ends(self, obj: Any = None, f: Any = None, *_: Any, **__: Any) -> None:
        if not _is_pickling(obj, f):
            self.ends()

    def ends(self, *_: Any, **__: Any) -> None:
        if (save := self._current) is None:
            return
        if save.content and save.path and not save.has_failed:
            identity, folder = identity_of(save.path), _working_folder()
            self._connection.send(Saved(save.path, save.content, save.step, save.update, identity, folder))
        self._open = [other for other in self._open if other is not save]
        self._connection.ring.append(ring.SAVE, value=save.began)
        values = self._connection.page.values
        if not (save.has_failed or self._open):  # an outer save may still fail
            values[counters.SAVE_SUCCEEDED_AT] = monotonic()
        values[counters.SAVED_AT], values[counters.SAVING] = monotonic(), len(self._open)
        values[counters.OWN_WORK] += 1


def _caller() -> tuple[tuple[str, int], bool]:
    """Return the line that called the saver, and whether it is the user's own."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(OWN_FOLDER)
        or frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "safetensors")
    ):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno), is_user_file(frame.f_code.co_filename)


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:  # it has been removed
        return ""


def _is_pickling(saved: Any, target: Any) -> bool:
    """torch pickles a storage by saving it to memory, as every object collective does."""
    return isinstance(target, io.BytesIO) and type(saved).__name__.endswith("Storage")
