"""The one place that waits: on descriptors, signals and the nearest deadline. Adapters post their events here."""

import contextlib
import heapq
import itertools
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
from ..core.events import Tick
from ..protocol.codec import Message, Unreadable, unreadable_tags
from ..protocol.wire import Channel

Result = TypeVar("Result")


class Loop:
    """The main thread's event loop. Other threads may call only `wake` and `call_soon`. Callbacks must not block."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._selector = selectors.DefaultSelector()
        self._channels: set[Channel] = set()
        self._after_turn: list[Callable[[], None]] = []
        self._soon: deque[Callable[[], object]] = deque()
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._timer_numbers = itertools.count()
        self._events: list[Message] = []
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
        """Pass on the channel's messages. Return a function that takes in at once whatever has arrived."""

        def read() -> None:
            if channel in self._channels:
                for message in channel.receive():
                    if not isinstance(message, Unreadable):
                        on_message(message)
                self._warn_of_unreadable()
                if channel.closed and channel in self._channels:
                    self.drop(channel)
                    on_close()

        self._channels.add(channel)
        self.watch(channel.fileno(), read)
        return read

    def _warn_of_unreadable(self) -> None:
        while unreadable_tags:
            tag = unreadable_tags.pop()
            what = f"a record of the type {tag!r}" if tag else "a line without a type"
            self._warn(f"ddplaunch could not read {what} from one of its own processes, and the job goes on without it")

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
        """End the loop's wait. Any thread may call this."""
        with contextlib.suppress(OSError):
            self._waker.send(b"\0")

    def wake_at(self, moment: float) -> None:
        self._next_wake = min(self._next_wake, moment)

    def call_soon(self, action: Callable[[], object]) -> None:
        """Queue an action for the loop's thread. Any thread may call this."""
        self._soon.append(action)
        self.wake()

    def call_later(self, seconds: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._timer_numbers), action))

    def in_thread(self, work: Callable[[], Result], then: Callable[[Result | None], object]) -> None:
        """Run `work`, which may block, in a thread. `then` runs in the loop, with None if the work has failed."""

        def run() -> None:
            result = None
            try:
                result = work()
            except Exception:
                debug_log.swallowed("working in a thread")
            self.call_soon(lambda: then(result))

        try:
            threading.Thread(target=run, daemon=True).start()
        except RuntimeError:  # the job has used up the threads that we may have, for now
            debug_log.swallowed("starting a thread")
            self.call_soon(lambda: then(None))

    def post(self, event: Message) -> None:
        self._events.append(event)

    def wait(self, deadline: float) -> list[Message]:
        """Run one turn. The clock is read first, so that a timer or a `Tick` follows all that had arrived by then."""
        began = time.monotonic()
        for channel in self._channels:
            if channel.backlog:
                channel.flush()
                self.wake_at(began + 0.002)
        wake_at = min(deadline, self._next_wake, self._timers[0][0] if self._timers else math.inf)
        timeout = 0.0 if self._soon or self._events else min(max(wake_at - began, 0), 3600)
        self._next_wake = math.inf
        for key, _ in self._selector.select(timeout):
            if self._selector.get_map().get(key.fd) is key:  # an earlier callback may have closed it
                key.data()
        while self._timers and self._timers[0][0] <= began:
            heapq.heappop(self._timers)[2]()
        while self._soon:
            self._soon.popleft()()
        for action in self._after_turn:
            action()
        events, self._events = self._events, []
        return [*events, Tick()] if began >= deadline else events
