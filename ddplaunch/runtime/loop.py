"""The one place that waits: on descriptors, signals and the nearest deadline."""

import contextlib
import math
import selectors
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from .. import debug_log
from ..protocol.wire import Channel, Message

Result = TypeVar("Result")


class Loop:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._channels: set[Channel] = set()
        self._after_turn: list[Callable[[], None]] = []
        self._soon: deque[Callable[[], object]] = deque()
        self._next_wake = math.inf
        self._wakeup, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        self.watch(self._wakeup.fileno(), lambda: self._wakeup.recv(4096))

    def watch(self, fd: int, on_readable: Callable[[], object]) -> None:
        self._selector.register(fd, selectors.EVENT_READ, on_readable)

    def unwatch(self, fd: int) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(fd)

    def listen(
        self, channel: Channel, on_message: Callable[[Message], None], on_close: Callable[[], None]
    ) -> Callable[[], None]:
        """Returns a function that takes in at once whatever has arrived."""

        def read() -> None:
            if channel in self._channels:
                for message in channel.receive():
                    on_message(message)
                if channel.closed and channel in self._channels:
                    self.drop(channel)
                    on_close()

        self._channels.add(channel)
        self.watch(channel.fileno(), read)
        return read

    def drop(self, channel: Channel) -> None:
        if channel in self._channels:
            self._channels.discard(channel)
            self.unwatch(channel.fileno())
        channel.close()

    def on_signal(self, signum: int, action: Callable[[], object]) -> None:
        """The handler only queues the action, for the loop's next turn."""
        signal.signal(signum, lambda *_: self._soon.append(action))

    def after_each_turn(self, action: Callable[[], None]) -> None:
        self._after_turn.append(action)

    def wake(self) -> None:
        """From any thread."""
        with contextlib.suppress(OSError):
            self._waker.send(b"\0")

    def wake_at(self, moment: float) -> None:
        self._next_wake = min(self._next_wake, moment)

    def call_soon(self, action: Callable[[], object]) -> None:
        """From any thread."""
        self._soon.append(action)
        self.wake()

    def turn(self, deadline: float = math.inf) -> None:
        for channel in self._channels:
            if channel.backlog:
                channel.flush()
                self.wake_at(time.monotonic() + 0.002)
        timeout = 0.0 if self._soon else min(deadline, self._next_wake) - time.monotonic()
        self._next_wake = math.inf
        for key, _ in self._selector.select(min(max(timeout, 0), 3600)):
            if self._selector.get_map().get(key.fd) is key:  # an earlier callback may have closed it
                key.data()
        while self._soon:
            self._soon.popleft()()
        for action in self._after_turn:
            action()

    def until(self, condition: Callable[[], object], timeout: float = math.inf, poll: float = math.inf) -> bool:
        """Keep turning, so that output and signals still get through. False if the time ran out."""
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() >= deadline:
                return False
            self.turn(min(deadline, time.monotonic() + poll))
        return True

    def offload(
        self, work: Callable[[], Result], timeout: float, give_up: Callable[[], object] = bool
    ) -> Result | None:
        """Run blocking work in a thread while the loop turns. None if it fails or takes too long."""
        results: list[Result | None] = []

        def run() -> None:
            result = None
            try:
                result = work()
            except Exception:
                debug_log.swallowed("working in a thread")
            results.append(result)
            self.wake()

        threading.Thread(target=run, daemon=True).start()
        self.until(lambda: results or give_up(), timeout)
        return results[0] if results else None
