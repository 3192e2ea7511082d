"""Writes from a thread, so that a stalled reader or disk never holds up the loop."""

import contextlib
import os
import select
import stat
import threading
from collections import deque
from collections.abc import Callable
from typing import Protocol

_FULL = 4 << 20
_OVERFLOWING = 4 * _FULL
_COST_OF_AN_ENTRY = 100
_READER_DIES_WITHIN_MS = 300


class Target(Protocol):
    def write(self, data: bytes) -> None: ...


class Descriptor:
    """A file descriptor that a `QueuedWriter`'s thread writes to. After the first error, what is written is dropped."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.error: OSError | None = None
        self.may_move_to_terminal = False

    def _move_if_reader_leaves(self) -> None:
        """Switch to /dev/tty if the pipe's reader dies of our Ctrl-C. Until it has died, the pipe swallows output."""
        self.may_move_to_terminal = False
        poller = select.poll()
        poller.register(self.fd, select.POLLERR)
        if stat.S_ISFIFO(os.fstat(self.fd).st_mode) and poller.poll(_READER_DIES_WITHIN_MS):
            with contextlib.suppress(OSError):
                self.fd, self.error = os.open("/dev/tty", os.O_WRONLY), None

    def write(self, data: bytes) -> None:
        if self.may_move_to_terminal:
            self._move_if_reader_leaves()
        rest = memoryview(data)
        while rest and not self.error:
            try:
                rest = rest[os.write(self.fd, rest) :]
            except BlockingIOError:  # another program made the terminal non-blocking
                select.select([], [self.fd], [])
            except OSError as error:
                self.error = error


class QueuedWriter:
    """A queue that the loop fills and a thread writes out, calling `on_change`. An overflow is dropped."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._queue: deque[tuple[Target, bytes]] = deque()
        self._condition = threading.Condition()
        self._size = 0
        self._thread: threading.Thread | None = None
        self.dropped = 0
        self.watched = False  # the loop is waiting for us to catch up

    @property
    def is_full(self) -> bool:
        return self._size >= _FULL

    @property
    def is_idle(self) -> bool:
        return not self._size

    def write(self, target: Target, data: bytes, *, always: bool = False) -> None:
        if self._size >= _OVERFLOWING and not always:
            self.dropped += len(data)
            return
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()
        with self._condition:
            self._queue.append((target, data))
            self._size += len(data) + _COST_OF_AN_ENTRY
            self._condition.notify()

    def _run(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._queue)
                entries, self._queue = self._queue, deque()
            batches: dict[Target, list[bytes]] = {}
            for target, data in entries:
                batches.setdefault(target, []).append(data)
            for target, pieces in batches.items():
                target.write(b"".join(pieces))
            with self._condition:
                self._size -= sum(len(data) + _COST_OF_AN_ENTRY for _, data in entries)
            if self.watched or any(getattr(target, "error", None) for target in batches):
                self._on_change()
