"""Tells the checkpoint guard of each write, rename and removal, from Python's audit events.

Those come from every library and spelling alike, and no function of `os` or `io` has to be replaced.
"""

import glob
import itertools
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from ..shield import Shield, transparent
from .checkpoint_guard import CheckpointGuard

_CHECKPOINT_NAME = re.compile(r"\.(pt|pth|ckpt|safetensors|distcp|pkl|pickle|bin|npz|tar)(\.(tmp|temp|new|part|gz))?$")
_WORD = re.compile(r"""[^\s;&|<>"']+""")
_MOST_WORDS = 100
_NO_FOLDER = (-1, None)  # a name relative to an open folder is part of an `rmtree`, which has an event of its own


def path_of(name: Any) -> str:
    return os.path.abspath(os.fsdecode(name)) if isinstance(name, str | bytes | os.PathLike) else ""


def entry_of(name: Any) -> str:
    """Renaming and removing act on a symbolic link itself, where writing follows it."""
    folder, last = os.path.split(path_of(name))
    return os.path.join(os.path.realpath(folder), last)


def paths_named_in(command: Any, folder: str = "", most: int = _MOST_WORDS) -> list[str]:
    """But for the folder that it runs in, and those above it."""
    folder = os.path.realpath(folder)
    parts = command if isinstance(command, list | tuple) else [command]
    texts = [os.fsdecode(part) for part in parts if isinstance(part, str | bytes | os.PathLike)]
    words = [*texts, *(word for text in texts for word in _WORD.findall(text))]
    words = [word for word in dict.fromkeys(words) if "\0" not in word][:most]
    named = (os.path.join(folder, name) for word in words for name in glob.iglob(word, root_dir=folder))
    paths = (each for name in itertools.islice(named, most) for each in (entry_of(name), os.path.realpath(name)))
    return [path for path in dict.fromkeys(paths) if not (folder + os.sep).startswith(path.rstrip(os.sep) + os.sep)]


class FileEvents:
    def __init__(self, shield: Shield, guard: CheckpointGuard) -> None:
        self._shield, self._guard = shield, guard
        self._listening_in = 0  # a pid, since a fork inherits the hook and has a guard of its own
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._opening,
            "os.rename": self._renaming,
            "os.remove": self._removing,
            "shutil.rmtree": self._removing,
            "shutil.copyfile": self._copying,
            "os.system": self._running,
            "subprocess.Popen": lambda _, arguments, *__: self._running(arguments),
        }

    def listen(self, *_: Any) -> None:
        """Begins at the first step or distributed save, so that start-up pays nothing. It cannot be undone."""
        if self._listening_in:
            return
        self._listening_in = os.getpid()
        handlers, safely = self._handlers, self._shield.safely

        @transparent
        def on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers and (event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)):
                safely(self._handle, event, arguments)

        self._shield.hide_from_compiler(sys.modules["torch"])
        sys.addaudithook(on_audit_event)

    def _handle(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._listening_in == os.getpid() and not self._guard.is_at_work and not sys.is_finalizing():
            with self._guard.working():
                self._handlers[event](*arguments)

    def _opening(self, name: Any, _: Any, flags: int) -> None:
        if isinstance(name, int) or flags & os.O_APPEND:
            return
        path = os.path.realpath(path_of(name))
        is_new = not os.path.exists(path)
        if not (is_new or os.path.isfile(path)):  # `tempfile` names its folder in this event
            return
        if is_new or (flags & os.O_TRUNC and not flags & os.O_EXCL):
            self._guard.opening(path, is_new=is_new, is_named_as_checkpoint=bool(_CHECKPOINT_NAME.search(path)))
        else:
            self._guard.editing(path)

    def _renaming(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        if source_folder in _NO_FOLDER and target_folder in _NO_FOLDER and os.path.lexists(source):
            self._guard.renaming(entry_of(source), entry_of(target))

    def _removing(self, name: Any, folder: int | None = None) -> None:
        if folder in _NO_FOLDER:
            self._guard.removing(entry_of(name))

    def _copying(self, source: Any, target: Any) -> None:
        if not (os.path.exists(target) and os.path.samefile(source, target)):  # which shutil is about to refuse
            self._guard.copying(os.path.realpath(path_of(source)), os.path.realpath(path_of(target)))

    def _running(self, command: Any) -> None:
        """What `cp`, `mv` or `rm` will do is unknown, so each checkpoint that a command names may be changed."""
        for path in paths_named_in(command):
            self._guard.editing(path)
