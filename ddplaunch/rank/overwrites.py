"""Under `--on-nan stop`, keeps NaN weights off files that exist."""

import contextlib
import io
import itertools
import os
import re
import sys
import threading
import time
from types import ModuleType
from typing import Any

from . import stacks
from .link import Link
from .nan import NanWatch

_NAN_EXIT_CODE = 65
_NOTICEABLE, _SHARE_FOR_CHECKS = 0.02, 0.01
_SAVES = re.compile(rb"torch\.save\(|pickle\.dump\(")
_BINARY_WRITE = re.compile(rb"""["'](wb|w\+b|wb\+)["']""")
_DESTRUCTIVE = frozenset(("open", "os.rename", "os.remove", "shutil.rmtree"))
_MOST_SOURCE = 1 << 20


class OverwriteGuard:
    def __init__(self, link: Link, nan: NanWatch) -> None:
        self._link, self._nan = link, nan
        self._is_auditing = self._has_read_script = False
        self._earlier_modules = 0
        self.forget()
        link.on_import("torch.optim.optimizer", self._watch_optimizers)

    def script_begins(self) -> None:
        self._earlier_modules = len(sys.modules)

    def _watch_optimizers(self, module: Any) -> None:
        self._link.wrap(module.Optimizer, "__init__", after=self._read_script)

    def forget(self) -> None:
        self._checked_at_step = self._affordable_at = 0.0
        self._poisoned = False
        self._new_files: set[str] = set()

    def _read_script(self, *_: Any, **__: Any) -> None:
        is_first, self._has_read_script = not self._has_read_script, True
        if is_first and self._link.settings.on_nan == "stop" and _script_opens_files_to_save(self._earlier_modules):
            self._start_auditing()

    def before_save(self, target: object) -> None:
        if self._link.settings.on_nan != "stop":
            return
        if isinstance(target, io.BufferedWriter | io.BufferedRandom):
            # Its opening has emptied it, so next time is the first that we can be in time.
            self._start_auditing()
        self._check(overwrites=isinstance(target, str | os.PathLike) and os.path.exists(target))
        self._refuse_if_valuable(target)

    def _check(self, *, overwrites: bool) -> None:
        step, began = self._nan.passes, time.monotonic()
        if step != self._checked_at_step and (overwrites or began >= self._affordable_at):
            self._checked_at_step = step
            self._poisoned, cost = self._nan.check_weights(is_final=False), time.monotonic() - began
            # A script that saves something new in every step must not be slowed by looking at a large model.
            self._affordable_at = began + cost / _SHARE_FOR_CHECKS if cost > _NOTICEABLE else 0.0
            if self._poisoned:
                # A write to a new file may be a dump for debugging, so it goes ahead. But it may also be the first
                # half of a rename or a rotation.
                self._start_auditing()
            else:
                self._new_files.clear()

    def _start_auditing(self) -> None:
        """Only where it is needed: an audit hook cannot be removed, and is called even for `id()`."""
        destructive, is_finalizing = _DESTRUCTIVE, sys.is_finalizing  # the hook outlives this module's variables

        def audit(event: str, args: tuple[Any, ...]) -> None:
            if event in destructive and not is_finalizing():
                self._link.safely(self._audit, event, args)

        if not self._is_auditing:
            self._is_auditing = True
            self._link.hide_from_compiler(audit.__code__)
            sys.addaudithook(audit)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        target = args[1] if event == "os.rename" else args[0]
        is_removal = event in ("os.remove", "shutil.rmtree")
        if (event == "open" and not args[2] & os.O_TRUNC) or not self._link.channel:
            return
        if is_removal and ("/dev/shm" in str(target) or not threading.main_thread().is_alive()):  # mere cleaning up
            return
        # A script may well delete what a diverged model wrote, so that counts only after a save of NaN weights.
        if not is_removal and _is_checkpoint(target):
            self._check(overwrites=True)
        self._refuse_if_valuable(target)

    def _refuse_if_valuable(self, target: object) -> None:
        if not (self._poisoned and isinstance(target, str | bytes | os.PathLike)):
            return
        path = os.path.abspath(os.fsdecode(target))
        holds_data = os.listdir(path) if os.path.isdir(path) else os.path.isfile(path) and os.path.getsize(path)
        if not holds_data:
            self._new_files.add(path)
        elif path not in self._new_files and not path.endswith(".pyc"):
            self._poisoned = self._nan.check_weights(sparing=path)  # the script may have rolled back since
            if self._poisoned:
                raise SystemExit(_NAN_EXIT_CODE)


def _beginning(path: Any, length: int) -> bytes:
    with contextlib.suppress(OSError):
        if not isinstance(path, int) and os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(length)
    return b""


def _is_checkpoint(path: object) -> bool:
    """torch's zip format, a pickle with tensors in it, or safetensors."""
    start = _beginning(path, 2048)
    return start[:4] == b"PK\x03\x04" or (start[:1] == b"\x80" and b"torch" in start) or start[8:10] == b'{"'


def _script_opens_files_to_save(earlier_modules: int) -> bool:
    """Whether its own code looks as if it opens a checkpoint's file itself."""
    # Even a look at the template's modules would copy the pages that the ranks share.
    latest = list(itertools.islice(reversed(sys.modules.values()), max(len(sys.modules) - earlier_modules, 0)))
    files = [vars(module).get("__file__") for module in latest if type(module) is ModuleType]  # a lazy one would load
    # `__main__` is among the earlier ones, so its file comes from the stack.
    paths = {path for path in files if isinstance(path, str)} | {frame.file for frame in stacks.here()}
    sources = (_beginning(path, _MOST_SOURCE) for path in paths if path.endswith(".py") and stacks.is_user_file(path))
    return any(_SAVES.search(source) and _BINARY_WRITE.search(source) for source in sources)
