"""The core's state and the events since, as lines of JSON in the run record. A replay gives the same verdict.

Each file begins with the whole state, so that the older ones can be dropped.
"""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path

from ..console.writer import Target
from ..core.job import Job
from ..protocol.codec import Message, decode, dumps, loads

NAME = "journal.jsonl"
_FILE_SIZE = 1 << 20  # bytes of events in one file, besides the state; the file before it is kept too
_FLUSH_EVERY = 10.0


class _File:
    """One file of the journal. Its first write, on the writer's thread, moves the previous file aside."""

    def __init__(self, path: Path) -> None:
        self._path, self._is_new = path, True

    def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            if self._is_new and self._path.exists():
                os.replace(self._path, f"{self._path}.1")
            self._is_new = False
            with open(self._path, "ab") as file:
                file.write(data)


class Journal:
    """Buffers the core's events for the run record. Only the loop's thread enters it."""

    def __init__(self, folder: Path, job: Job, write: Callable[[Target, bytes], None]) -> None:
        self._path, self._job, self._write = folder / NAME, job, write
        self._flushed_at = 0.0
        self._begin_file()

    def _begin_file(self) -> None:
        self._file, self._lines, self._size = _File(self._path), [dumps(self._job)], 0

    def note(self, event: Message, now: float) -> None:
        """Record an event. Call this before the core handles it, since a new file begins with the core's state."""
        if self._size > _FILE_SIZE:
            self.flush()
            self._begin_file()
        self._lines.append(dumps([now, event]))
        self._size += len(self._lines[-1])
        if now - self._flushed_at > _FLUSH_EVERY:
            self._flushed_at = now
            self.flush()

    def flush(self) -> None:
        if self._lines:
            self._write(self._file, "".join(f"{line}\n" for line in self._lines).encode())
            self._lines = []


def replay(path: Path) -> Job:
    state, *lines = path.read_text().split("\n")[:-1]  # a kill may have cut the last line short
    job = loads(Job, state)
    for now, event in map(json.loads, lines):
        job.handle(decode(Message, event), now)
    return job
