"""Times the main thread exactly, by the stretches between our hooks. time_samples.py divides each stretch further.

The hooks only note events. Adding them up later, many at a time, costs far less than in the midst of a step.
"""

import threading
from collections import deque
from time import monotonic
from typing import Any

from ..protocol import counters
from .connection import Connection
from .loaders import Reading

STRETCHES = OUTSIDE, DATA, FORWARD, BETWEEN_PASSES, BACKWARD, AFTER_UPDATE, SAVING = range(7)
BACKWARD_ENDS = len(STRETCHES)
START_UP = 2  # backward passes, in which torch and DDP set themselves up

_MOST_EVENTS = 65536  # more than the quickest loader makes between two turns of the probe's thread
_EVALUATING_AFTER = 0.3  # seconds: several of the longest steps that may go untimed on a GPU

# The stretch that begins, or BACKWARD_ENDS; when; the thread; and for a batch, its Reading and its indices.
Event = tuple[int, float, int, tuple[Reading, Any] | None]


class Timeline:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.forget()

    def forget(self) -> None:
        self.events: deque[Event] = deque(maxlen=0)  # while dormant, nobody would read them
        self._lock = threading.RLock()
        self.main_thread = threading.main_thread().ident
        self.has_wrapper = False
        # The rest is as of the latest `catch_up`.
        self.seconds = [0.0 for _ in STRETCHES]
        self.settled = self.seconds.copy()  # as they were when the latest backward pass ended
        self.stretch, self.since = OUTSIDE, monotonic()
        self.passes = self.updates_before = self.samples = 0
        self.workers: int | None = None  # of the loader that is trained on
        self.began = self._stepped_at = 0.0
        self.latest_steps = (0.0, 0.0)  # their seconds
        self._reading: Reading | None = None  # the latest to give a batch
        self._drawn = 0  # samples from it, since the latest backward pass
        self._trained_on: Reading | None = None

    def start(self) -> None:
        self.events = deque(maxlen=_MOST_EVENTS)

    def enter(self, stretch: int, batch: tuple[Reading, Any] | None = None) -> None:
        """step_hooks.py has this line written out."""
        self.events.append((stretch, monotonic(), threading.get_ident(), batch))

    def saving(self, is_under_way: bool) -> None:
        self.enter(SAVING if is_under_way else OUTSIDE)

    @property
    def is_evaluating(self) -> bool:
        """Or otherwise passing our hooks, long after a short step's backward pass."""
        return self.since - self._stepped_at > _EVALUATING_AFTER

    def catch_up(self) -> None:
        """From any thread."""
        with self._lock:
            while self.events:
                stretch, at, thread, batch = self.events.popleft()
                if thread != self.main_thread:
                    continue
                self.seconds[self.stretch] += at - self.since
                self.since = at
                if batch:
                    self._batch_given(*batch)
                if stretch == BACKWARD_ENDS:
                    self._backward_ends()
                elif stretch == BACKWARD:
                    self._backward_begins()
                elif (stretch, self.stretch) != (AFTER_UPDATE, BACKWARD):  # each parameter's optimizer, in its hook
                    self.stretch = stretch

    def _batch_given(self, reading: Reading, indices: Any) -> None:
        if type(indices) is list and indices:
            earlier = self._drawn if reading is self._reading else 0  # not those of a validation
            self._reading, self._drawn = reading, earlier + len(indices)

    def _backward_begins(self) -> None:
        self.stretch = BACKWARD
        if self._drawn and self._reading:
            self.samples, self._drawn = self.samples + self._drawn, 0
            if self._reading is not self._trained_on:
                self._trained_on, self.workers = self._reading, self._reading.workers
                self._connection.page.values[counters.EPOCHS] += 1

    def _backward_ends(self) -> None:
        if self.stretch != BACKWARD:
            return
        self.latest_steps = self.latest_steps[1], self.since - self._stepped_at
        self.stretch, self.passes, self._stepped_at = OUTSIDE, self.passes + 1, self.since
        if self.passes == START_UP:
            self.seconds, self.began, self.samples = [0.0 for _ in STRETCHES], self.since, 0
            self.updates_before = int(self._connection.page.values[counters.UPDATES])
        self.settled = self.seconds.copy()
