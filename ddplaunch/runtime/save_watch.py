"""During a stop: which checkpoints are being written, and whether they are worth waiting past the deadline for."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from .. import debug_log
from ..protocol import counters
from ..reaper import linux
from . import open_writes
from .crew import Crew
from .node import Node
from .open_writes import OpenWrite
from .rank import Rank

_LOOK_EVERY, _FIRST_LOOK_WAIT = 0.1, 1.0
_MENTION_AFTER = 0.3
_NEXT_FILE_WITHIN = 3.0
_MOST_LATE_SAVES = 100
_MOST_MENTIONS = 3


class SaveWatch:
    def __init__(self, node: Node, crew: Crew) -> None:
        self._node, self._crew, self._timeout = node, crew, node.spec.shutdown_timeout
        self._began = self._grew_at = time.monotonic()
        self.deadline = self._began + self._timeout
        self.unseen: list[OpenWrite] = []
        self._sizes: dict[str, object] = {}  # by what to call the save
        self._written_at = 0.0
        self._steps_at_start = self._steps()
        self._steps_at_deadline: float | None = None
        self._awaited: set[str] = set()  # past the deadline
        self._late_saves = 0
        self._mentioned: set[str] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """From a thread, because a file system may hang."""
        has_looked, is_over = threading.Event(), threading.Event()

        def watch() -> None:
            while not is_over.is_set():
                try:
                    self._look()
                except Exception:
                    debug_log.swallowed("watching checkpoints")
                has_looked.set()
                self._node.loop.wake()
                is_over.wait(_LOOK_EVERY)

        threading.Thread(target=watch, daemon=True).start()
        self._node.loop.until(has_looked.is_set, _FIRST_LOOK_WAIT)
        try:
            yield
        finally:
            is_over.set()

    @property
    def is_writing(self) -> bool:
        return bool(self._sizes)

    def _steps(self) -> float:
        pages = [rank.probe.page.values for rank in self._crew.all_ranks if rank.probe]
        return sum(page[counters.BACKWARDS] + page[counters.BEATS] for page in pages)

    def _writers(self) -> dict[str, Rank]:
        saving = (rank for rank in self._crew.all_ranks if rank.is_saving(time.monotonic(), 0.0))
        return {rank.saved_path or f"rank {rank.view.rank}'s checkpoint": rank for rank in saving}

    def _look(self) -> None:
        children = [seat.child for seat in self._crew.seats]
        self.unseen = open_writes.find(child.pid for child in children if child.pid and not child.is_over)
        sizes: dict[str, object] = {write.path: _size(write.path) for write in self.unseen if self.is_a_save(write)}
        for name, rank in self._writers().items():
            # Some savers fill a temporary file, or a folder.
            io = linux.io(rank.probe.pid) if rank.probe else None
            sizes[name] = _size(rank.saved_path), io and io.written >> 16
        now = time.monotonic()
        if sizes.items() - self._sizes.items():
            self._grew_at = now
        self._sizes, self._written_at = sizes, now if sizes else self._written_at

    def is_a_save(self, write: OpenWrite) -> bool:
        """And not a data set or a log that is being streamed, for all that we can tell."""
        return write.is_checkpoint or (write.is_dump and self._steps() == self._steps_at_start)

    def mention(self, path: str) -> None:
        if path not in self._mentioned and len(self._mentioned) < _MOST_MENTIONS:
            self._mentioned.add(path)
            keys = "a second Ctrl-C" if self._node.interrupts.has_had_ctrl_c else "Ctrl-C twice"
            self._node.say(f"stopping once {path} is written; {keys} will break it")

    def is_time_up(self) -> bool:
        now, sizes = time.monotonic(), self._sizes
        for name in list(sizes)[:1] if now - self._began > _MENTION_AFTER else []:
            self.mention(name)
        if now < self.deadline:
            return False
        if not self._node.spec.outwaits_saves or now - self._grew_at > self._timeout:
            return True
        if self._steps_at_deadline is None:
            self._steps_at_deadline = self._steps()
        # A script that ignores the signal, and goes on saving as it trains, must end all the same.
        may_begin_more = self._steps() == self._steps_at_deadline and self._late_saves < _MOST_LATE_SAVES
        self._late_saves += len(sizes.keys() - self._awaited)
        self._awaited = set(sizes) if may_begin_more else self._awaited & sizes.keys()
        return not self._awaited and not (may_begin_more and now - self._written_at < _NEXT_FILE_WITHIN)

    def signal_sent(self) -> None:
        """The time that a save has taken is not taken from the ranks' own ending."""
        if self._node.spec.outwaits_saves and time.monotonic() - self._grew_at < self._timeout:
            self.deadline, self._steps_at_deadline = time.monotonic() + self._timeout, None

    def warn_if_cut_short(self) -> None:
        unseen = [write.path for write in self.unseen if write.is_open and self.is_a_save(write)]
        for name in dict.fromkeys([*self._writers(), *unseen]):
            self._node.warn(f"cut {name}", f"{name} was still being written when the job was killed, and may be broken")


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0
