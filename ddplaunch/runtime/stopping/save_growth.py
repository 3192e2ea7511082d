"""Measures the saves that probes have announced. A save grows with its own files, whatever else its process writes."""

import contextlib
import os
import re
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from ...core.bulk import BulkMeter
from ...reaper import descriptors, linux
from .file_kinds import is_log, is_temporary, kind_of

_UNNAMED = re.compile(r"/#\d+ \(deleted\)$|\.ddplaunch-partial$")  # what an atomic save writes to


@dataclass
class SavingProcess:
    pid: int
    path: str  # empty for a save to memory, or to a stream
    printed: int  # bytes of its rank's output


@dataclass
class _Stream:
    written: int
    at: float
    meter: BulkMeter = field(default_factory=BulkMeter)
    bursts: int = 0


class SaveGrowth:
    """Measures saves from look to look. Call it from one thread at a time, not the loop's: a file system may hang."""

    def __init__(self) -> None:
        self._streams: dict[int, _Stream] = {}

    def measure(self, writer: SavingProcess, saved_paths: Collection[str]) -> list[int]:
        """Return numbers that change while the save grows. Another thread of the rank may write to `saved_paths`."""
        written = [file for file in descriptors.regular_files(writer.pid) if file.is_written]
        own = _files_at(writer.path) | {file.path for file in written if _stands_in_for(file.path, writer.path)}
        others = {file.path for file in written if file.path in saved_paths}
        logged = writer.printed + sum(file.position for file in written if is_log(file.path))
        unnamed = [file.size for file in written if _is_next_version(file.path, writer.path)]
        return [*_state_of(own | others), *unnamed, 0 if own else self._bursts(writer.pid, logged)]

    def _bursts(self, pid: int, logged: int) -> int:
        """A save to a pipe or an object store has no file, and shows only in the bulk of what its process writes."""
        io, now = linux.io(pid) or linux.Io(), time.monotonic()
        written = io.written - logged
        stream = self._streams.setdefault(pid, _Stream(written, now))
        if stream.meter.is_bulk(written - stream.written, now - stream.at):
            stream.bursts += 1
        stream.written, stream.at = written, now
        return stream.bursts


def _files_at(path: str) -> set[str]:
    """A checkpoint's folder counts with all ranks' shards, since each rank waits for the slowest."""
    if os.path.isfile(path):
        return {path}
    with contextlib.suppress(OSError):
        return {os.path.join(path, name) for name in os.listdir(path) if kind_of(name) or is_temporary(name)}
    return set()


def _stands_in_for(path: str, target: str) -> bool:
    """True if the file at `path` will be renamed to the target, or lies in the target's folder."""
    if not target or is_log(path):
        return False
    folder, name = os.path.split(os.path.realpath(target))
    if path.startswith(os.path.join(folder, name, "")):
        return bool(kind_of(path)) or is_temporary(path)
    is_beside = os.path.dirname(path) in (folder, os.path.realpath(os.path.dirname(target)))
    is_named_after = os.path.basename(path).lstrip(".").startswith(f"{name}.")
    return is_beside and (is_named_after or is_temporary(path))


def _is_next_version(path: str, target: str) -> bool:
    return bool(_UNNAMED.search(path)) and os.path.dirname(path) == os.path.dirname(os.path.realpath(target))


def _state_of(paths: Collection[str]) -> list[int]:
    """Return size, blocks and time of change, since a saver may set the size first and then fill the file."""
    size = blocks = changed_at = 0
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            size, blocks = size + status.st_size, blocks + status.st_blocks
            changed_at = max(changed_at, status.st_mtime_ns)
    return [size, blocks, changed_at]
