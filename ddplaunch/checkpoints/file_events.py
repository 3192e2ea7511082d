"""Tells the guard of Python's file operations, from audit events. Listening begins once weights may be non-finite."""

import os
import sys
from collections.abc import Callable
from typing import Any

from ..probe.shield import Shield, transparent
from .guard import Guard

_NO_FOLDER = (-1, None)  # a name relative to an open folder is part of an `rmtree`, which has an event of its own


def path_of(name: Any) -> str:
    return os.path.abspath(os.fsdecode(name)) if isinstance(name, str | bytes | os.PathLike) else ""


def _entry_of(name: Any) -> str:
    """Renaming and removing act on a symbolic link itself, where writing follows it."""
    folder, last = os.path.split(path_of(name))
    return os.path.join(os.path.realpath(folder), last)


def _on_entry(handler: Callable[[str], None]) -> Callable[..., None]:
    """Adapt a handler to audit events whose first argument is a name and whose last is its `dir_fd`."""
    return lambda name, *rest: handler(_entry_of(name)) if not rest or rest[-1] in _NO_FOLDER else None


class FileEvents:
    """Passes audit events on to the guard after `listen`. Every thread that does a file operation enters it."""

    def __init__(self, shield: Shield, guard: Guard) -> None:
        self._shield, self._guard = shield, guard
        self._listening_in = 0  # a pid, since a fork inherits the hook and has a guard of its own
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._opening,
            "os.rename": self._renaming,
            "os.remove": _on_entry(guard.removing),
            "shutil.rmtree": _on_entry(guard.removing),
            "os.rmdir": _on_entry(guard.removing_empty_folder),
            "os.mkdir": _on_entry(guard.making_folder),
        }

    def listen(self) -> None:
        """Install the audit hook, only once: Python cannot take it out again."""
        if self._listening_in:
            return
        self._listening_in = os.getpid()
        handlers, guard, safely = self._handlers, self._guard, self._shield.safely

        @transparent
        def on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers and guard.is_watching:
                safely(self._handle, event, arguments)

        self._shield.hide_from_compiler(sys.modules["torch"])
        sys.addaudithook(on_audit_event)

    def _handle(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._listening_in == os.getpid() and not sys.is_finalizing():
            with self._guard.working():
                self._handlers[event](*arguments)

    def _opening(self, name: Any, _: Any, flags: int) -> None:
        if flags & (os.O_TRUNC | os.O_EXCL) and not isinstance(name, int):
            path = os.path.realpath(path_of(name))
            if not os.path.exists(path) or (os.path.isfile(path) and not flags & os.O_EXCL):
                self._guard.writing(path)

    def _renaming(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        if source_folder in _NO_FOLDER and target_folder in _NO_FOLDER and os.path.lexists(source):
            self._guard.renaming(_entry_of(source), _entry_of(target))
