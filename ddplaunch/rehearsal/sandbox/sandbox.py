"""The sandbox as its owner sees it: a command to put in front of a run, and the files that the runs leave."""

import contextlib
import json
import math
import os
import select
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from ...checkpoints.formats import is_within
from ...errors import LaunchError
from ...reaper.services import own_command
from ...runs.remains import Remains, remove_tree
from . import entry, layers, places
from .calls import SeccompListener
from .downloads import downloads
from .files import State, state_of
from .guard import Refusal, SyscallGuard
from .made import Made
from .means import Means

_SETTLE_EVERY = 0.5
_LAYERS = ("upper", "tmp")


class Sandbox:
    """One rehearsal's sandbox, held by the conductor outside it. Call `serve` throughout each run, and `close` last."""

    def __init__(self, means: Means, remains: Remains) -> None:
        self.means, self.folder, self.working_folder = means, means.folder, os.getcwd()
        self.upper, self.tmp = (os.path.join(self.folder, name) for name in _LAYERS)
        caches, datasets = places.cache_folders(os.environ, self.working_folder), places.dataset_cache(os.environ)
        overlay = self.working_folder if means.has_overlay else ""
        self._places = places.Places(overlay, caches, datasets, places.hub_prefixes(os.environ))
        self._made = Made(remains.add)
        self.on_refusal: Callable[[Refusal, int], None] = lambda refusal, thread: None
        self.guard = SyscallGuard(self._places, self._made, self.folder, lambda *told: self.on_refusal(*told))
        self._listeners: dict[int, SeccompListener] = {}
        self._door = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)  # where a listener's descriptor arrives
        self._door.bind(os.path.join(self.folder, "door"))
        self._settled_at = 0.0
        self._kept: dict[str, tuple[State | None, str]] | None = None  # for `keep`: made file -> (state, copy)
        self._kept_folders: set[str] = set()
        self._for_all_runs: set[str] | None = None  # the made paths outside the layers that a reset keeps
        os.mkdir(self.tmp, 0o700)
        os.mkdir(self.upper)
        shutil.copymode(self.working_folder, self.upper)

    # ---- A run

    def wrapper(self, own_paths: list[str]) -> list[str]:
        """Return a prefix for a command. The command and all that it starts are then inside, and need `serve`."""
        self._places.own = [self.folder, *map(os.path.realpath, own_paths)]
        passages = [*self._places.own, *self._places.caches]
        if self.means.has_guard:
            passages = [path for path in passages if self.means.has_overlay and is_within(path, self.working_folder)]
        for folder in set(passages) & set(self._places.caches):  # only what exists can be mounted
            self._make_cache(Path(folder))
        upper, work = self.upper if self.means.has_overlay else "", tempfile.mkdtemp(dir=self.folder)
        arguments = [upper, work, passages, self._door.getsockname() if self.means.has_guard else ""]
        return [*own_command(entry.__name__, "-I", "-S"), self.folder, json.dumps(arguments)]

    def _make_cache(self, folder: Path) -> None:
        for path in (*reversed(folder.parents), folder):
            with contextlib.suppress(OSError):
                path.mkdir()
                self._made.folders.add(str(path))

    @property
    def environment(self) -> dict[str, str]:
        return {"TMPDIR": self.tmp}

    @property
    def real_devices(self) -> dict[str, int]:
        """Map each folder that the sandbox has put on another file system to the device that a real run would see."""
        real_tmp = next(filter(os.path.isdir, (os.environ.get("TMPDIR", ""), "/tmp", self.tmp)))
        moved = {self.tmp: real_tmp} | ({self.working_folder: self.working_folder} if self.means.has_overlay else {})
        return {folder: os.stat(real).st_dev for folder, real in moved.items()}

    def serve(self, seconds: float) -> None:
        """Answer held calls for this long. The sandbox has no thread, so a held call waits until this runs."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            poll = select.poll()
            for fd in filter(None, (self._made.events, self._door.fileno(), *self._listeners)):
                poll.register(fd, select.POLLIN)
            for fd, events in poll.poll(left * 1000):
                self._handle(fd, events)
        if deadline > self._settled_at + _SETTLE_EVERY:
            self._settled_at = deadline
            self._made.settle()

    def _handle(self, fd: int, events: int) -> None:
        if fd == self._made.events:
            self._made.read_events()
        elif fd == self._door.fileno():
            self._listeners |= {new: SeccompListener(new) for new in socket.recv_fds(self._door, 16, 1)[1]}
        elif events & select.POLLIN:
            self._listeners[fd].answer_one(self.guard.judge)
        else:  # the listener's processes have all gone
            os.close(self._listeners.pop(fd).fd)

    def _close_listeners(self) -> None:
        while self._listeners:
            os.close(self._listeners.popitem()[0])

    def end_run(self, cut_at: float) -> None:
        """Settle the files after a run. `cut_at` is when the first pass began that was cut short."""
        self._close_listeners()
        errors = Path(self.folder, entry.ERROR_FILE)
        if errors.exists() and (why := errors.read_text()):
            raise LaunchError(f"the sandbox could not be entered: {why}", 1)
        self._made.settle(is_run_over=True)
        cached = {path: file for path, file in self._made.files.items() if self._places.is_in_dataset_cache(path)}
        for path, file in cached.items():
            if file.made_at < cut_at and not path.endswith(".lock"):
                del self._made.files[path]  # a file that is forgotten is never removed
        if self._kept is not None:
            self._return_to_kept(self._kept)

    # ---- The files, from one run to the next

    def keep_for_all_runs(self) -> None:
        """Make the files as they are now the state that `reset` goes back to."""
        self._for_all_runs = {*self._made.files, *self._made.folders}
        self._copy_layers(self.folder, os.path.join(self.folder, "first"))

    def _copy_layers(self, source: str, target: str) -> None:
        try:
            for name in _LAYERS:
                layers.copy_layer(os.path.join(source, name), os.path.join(target, name), math.inf)
        except OSError as error:
            raise LaunchError(f"the command's files could not be copied into {self.folder}: {error}", 1) from None

    def keep(self, trained_at: float) -> None:
        """Copy the files as they are now, so that `end_run` can put them back."""
        if self._kept is not None:
            return
        folder, self._kept = Path(self.folder, "kept"), {}
        self._kept_folders = set(self._made.folders)
        try:
            folder.mkdir()
            for name in _LAYERS:
                layers.copy_layer(os.path.join(self.folder, name), str(folder / name), trained_at)
            for number, path in enumerate(self._made.files):
                if os.path.islink(path) or os.path.isfile(path):
                    copy = "" if layers.is_large_download(path, trained_at) else str(folder / str(number))
                    self._kept[path] = state_of(path), copy and shutil.copy2(path, copy, follow_symlinks=False)
        except OSError as error:
            raise LaunchError(f"the rehearsal's files could not be copied into {self.folder}: {error}", 1) from None

    def _return_to_kept(self, kept: dict[str, tuple[State | None, str]]) -> None:
        self._kept, folder = None, os.path.join(self.folder, "kept")
        for name in _LAYERS:
            remove_tree(os.path.join(self.folder, name))
            os.rename(os.path.join(folder, name), os.path.join(self.folder, name))
        unchanged = {path for path, (state, copy) in kept.items() if not copy or state == state_of(path)}
        self._made.remove_all_but(unchanged | self._kept_folders)
        for path in sorted(self._kept_folders):
            with contextlib.suppress(OSError):
                os.mkdir(path)
                self._made.making_folder(path)
        for path, (_, copy) in kept.items():
            if copy and not os.path.lexists(path):
                self._made.making(path, opener=0 if os.path.islink(copy) else os.getpid())
                with contextlib.suppress(OSError):  # the run that follows says what it misses
                    shutil.copy2(copy, path, follow_symlinks=False)
        self._made.settle(is_run_over=True)
        remove_tree(folder)

    def reset(self, trained_at: float = -math.inf) -> bool:
        """Remove what the runs have made, except downloads from before `trained_at`. Return whether there are any."""
        self._made.settle(is_run_over=True)
        given, first = self._for_all_runs or set(), os.path.join(self.folder, "first")
        times = {path: state[2] / 1e9 for path in self._made.files.keys() - given if (state := state_of(path))}
        kept = downloads(times, self._made.folders - given, trained_at)
        self._made.remove_all_but(kept | given)
        for name in _LAYERS:
            layers.remove_files_of(os.path.join(first, name), os.path.join(self.folder, name))
        in_layers = [layers.keep_only_downloads(self.upper, self.working_folder, trained_at)]
        in_layers.append(layers.keep_only_downloads(self.tmp, None, trained_at))
        if self._for_all_runs is not None:
            self._copy_layers(first, self.folder)
        return bool(kept) or any(in_layers)

    def close(self) -> list[str]:
        """Remove what the runs have made, and return the paths that had to be left."""
        self._close_listeners()
        self._made.remove_all_but(())
        self._door.close()
        if self._made.events is not None:
            os.close(self._made.events)
        caches = self._places.caches
        left = [*self._made.files, *(folder + os.sep for folder in self._made.folders)]
        return sorted(
            path
            for path in left
            if not any(is_within(path, cache) or is_within(cache, path.rstrip(os.sep)) for cache in caches)
        )
