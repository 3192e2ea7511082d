"""In a rehearsal: notes each file in the undo log before the script changes it."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

from ..keeping.formats import files_at, is_checkpoint
from ..keeping.ledger import is_within
from ..keeping.undo import SQLITE_JOURNALS, UndoLog, unshare
from ..probe.guards.file_events import entry_of, path_of, paths_named_in
from ..probe.shield import Callback, transparent

_NOT_FILES = ("/proc/", "/sys/")
_LOCKS = (".lock", ".lck")  # a twin of one would shut nobody out
_NOT_THE_USERS = ("__pycache__", ".ddplaunch-")
_MOST_NAMED = 10_000  # by one command
_NO_FOLDER = (-1, None)


def _everything_at(path: str) -> Iterator[str]:
    yield path
    for parent, folders, files in os.walk(path) if not os.path.islink(path) else ():
        yield from (os.path.join(parent, name) for name in (*folders, *files))


class SparedFiles:
    """One for the life of a process, and of its forks: an audit hook cannot be taken out."""

    def __init__(self, undo_folder: str, own_folders: list[str]) -> None:
        self.logs, self.own_folders = [UndoLog(undo_folder)], own_folders
        self.written: list[str] = []  # since training began, until somebody takes them
        self.is_training = False
        self._lock, self._inside = threading.RLock(), threading.local()
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._opening,
            "os.truncate": lambda name, _: self._opening(name, None, os.O_WRONLY),
            "os.rename": self._renaming,
            "os.link": lambda _, target, __, folder: self._removing(target, folder),
            "os.symlink": lambda _, target, folder: self._removing(target, folder),
            "os.mkdir": self._making_folder,
            "os.rmdir": self._removing,
            "os.remove": self._removing,
            "shutil.rmtree": self._removing,
            "sqlite3.connect": self._opening_database,
            "os.system": self._running,
            "subprocess.Popen": lambda _, arguments, folder, __: self._running(arguments, folder),
        }

    def listen(self) -> None:
        handlers = self._handlers

        @transparent
        def on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers and (event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)):
                self._handle(handlers[event], *arguments)

        sys.addaudithook(on_audit_event)
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def _handle(self, handler: Callable[..., None], *arguments: Any) -> None:
        """An error here fails the script's own call, which is better than harming the file."""
        if getattr(self._inside, "is_set", False) or sys.is_finalizing():
            return
        with self._lock:
            self._inside.is_set = True
            try:
                handler(*arguments)
            finally:
                self._inside.is_set = False

    @transparent
    def saving(self, original: Callback, /, *args: Any, **kwargs: Any) -> Any:
        """For the savers that write from native code. The file is their second argument."""
        name = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
        self._handle(self._opening, name, None, os.O_TRUNC)
        return original(*args, **kwargs)

    def _is_the_users(self, path: str) -> bool:
        is_special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
        is_ours = any(word in path for word in _NOT_THE_USERS) or any(is_within(path, own) for own in self.own_folders)
        return not (is_special or is_ours or path.startswith(_NOT_FILES) or path.endswith(_LOCKS))

    @contextlib.contextmanager
    def _changing(self, paths: list[str]) -> Iterator[list[str]]:
        paths = list(filter(self._is_the_users, paths))
        with contextlib.ExitStack() as locks:
            for log in self.logs if paths else ():
                locks.enter_context(log.locked())
                for path in paths:
                    log.note(path, is_from_training=self.is_training)
            yield paths

    def _opening(self, name: Any, _: Any, flags: int) -> None:
        path = os.path.realpath(path_of(name)) if path_of(name) else ""
        if not path or os.path.isdir(path) or (flags & os.O_EXCL and os.path.exists(path)):
            return
        with self._changing([path]) as changed:
            for each in changed:
                unshare(each, with_content=not flags & os.O_TRUNC)
            self.written += changed if self.is_training else []

    def _opening_database(self, name: Any) -> None:
        """SQLite writes from native code, to the file and to journals beside it."""
        text = os.fsdecode(name)
        path = unquote(urlsplit(text).path) if text.startswith("file:") else text
        if path not in ("", ":memory:"):
            for suffix in ("", *SQLITE_JOURNALS):
                self._opening(os.path.realpath(path) + suffix, None, os.O_RDWR)

    def _making_folder(self, name: Any, _: int, folder: int | None) -> None:
        if not os.path.lexists(name):
            self._removing(name, folder)

    def _removing(self, name: Any, folder: int | None = None) -> None:
        """Or making, at a path where nothing is. A name within an open folder is part of an `rmtree`."""
        if folder in _NO_FOLDER:
            with self._changing(list(_everything_at(entry_of(name)))):
                pass

    def _renaming(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        if source_folder in _NO_FOLDER and target_folder in _NO_FOLDER and os.path.lexists(source):
            old, new = entry_of(source), entry_of(target)
            sources = list(_everything_at(old))
            targets = [entry_of(new + each.removeprefix(old)) for each in sources]
            with self._changing([*sources, *targets]) as changed:
                self.written += [each for each in changed if self.is_training and is_within(each, new)]

    def _running(self, command: Any, folder: Any = None) -> None:
        """What `cp`, `mv` or `rm` will do is unknown, so what a command names is kept."""
        named = paths_named_in(command, path_of(folder), _MOST_NAMED)
        copied_here = (os.path.join(path_of(folder), os.path.basename(path)) for path in named)
        within = (each for path in named for each in files_at(path))
        for path in dict.fromkeys([*named, *within, *copied_here]):
            is_a_file = os.path.isfile(path)
            if is_a_file and is_checkpoint(path):
                self._opening(path, None, os.O_WRONLY)
            if os.path.islink(path) or (is_a_file and not os.access(path, os.X_OK)):
                with contextlib.suppress(PermissionError):  # then the command can hardly remove it either
                    self._removing(path)
