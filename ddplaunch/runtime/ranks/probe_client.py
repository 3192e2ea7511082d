"""The supervisor's end of one probe. Its page of counters outlives the process."""

import os
from collections.abc import Callable

from ...checks.catalog import ALL_CHECKS
from ...diagnose.passes import Passes
from ...protocol import counters, ring
from ...protocol.frames import Frame
from ...protocol.probe import Hello, Question, Topic
from ...protocol.wire import Channel

_DUMP_TAIL = 1 << 16


class ProbeClient:
    """One probe's channel, counters and stack dumps. It owns their descriptors; its owner must call `close`."""

    def __init__(self, channel: Channel, hello: Hello, pid: int, read: Callable[[], None]) -> None:
        page_fd, self._dump_fd = hello.fds
        self.channel, self.pid, self.read = channel, pid, read
        self.page = counters.CounterPage(page_fd)
        os.close(page_fd)
        self._reader = ring.Reader(self.page.ring)
        self.sites: dict[int, list[Frame]] = {}
        self.passes = Passes()
        self.folds = [check.fold() for check in ALL_CHECKS if check.fold]
        self.joined = False
        self.unanswered: set[Topic] = set()

    def fold_events(self) -> None:
        for event in self._reader.read():
            self.passes.take(event)
            for fold in self.folds:
                fold.take(event)

    def ask(self, topic: Topic, seconds: float = 0.0) -> None:
        if topic not in self.unanswered and not self.channel.closed:
            self.unanswered.add(topic)
            self.channel.send(Question(topic, seconds), wait=False)

    def owes(self, topic: Topic) -> bool:
        return topic in self.unanswered and not self.channel.closed

    @property
    def dump(self) -> str:
        """The end of what faulthandler has written."""
        start = max(os.fstat(self._dump_fd).st_size - _DUMP_TAIL, 0)
        return os.pread(self._dump_fd, _DUMP_TAIL, start).decode(errors="replace")

    def close(self) -> None:
        os.close(self._dump_fd)
        # The mapping holds a descriptor, which would otherwise wait for the collector.
        self.page = counters.CounterPage()
        self._reader = ring.Reader(self.page.ring)
