"""Most steps of a job are alike: a forward pass of the same wrapper, a backward pass, an update by the same optimizer.

While they are, and no watcher has asked for one, step_hooks.py only counts them. Anything else ends the routine, and
the watchers are first told what they have missed.
"""

import threading
from typing import Any, Literal

from ..protocol import counters
from ..protocol.observations import Transition
from .connection import Connection
from .ddp import DdpWatch
from .loaders import Reading
from .replicas import Replicas
from .steps import Steps
from .updates import Updates

_ALIKE = 4  # steps in a row, before it begins


class Routine:
    def __init__(
        self, connection: Connection, steps: Steps, updates: Updates, replicas: Replicas, ddp: DdpWatch
    ) -> None:
        self._connection, self._steps, self._updates = connection, steps, updates
        self._replicas, self._ddp = replicas, ddp
        self.forget()

    def forget(self) -> None:
        self.values = self._connection.page.values
        self.expects: Literal["forward", "backward", "update"] | None = None  # none outside the routine
        self.reducer: Any = None  # a weak reference
        self.optimizer = 0  # its id
        self.until = 0.0  # the count of updates that it may reach
        self.reading: Reading | None = None  # whose batches need only be noted. It does not depend on the rest
        self.iterator: Any = None  # a weak reference to its iterator
        self._alike, self._before = 0, [0, 0, 0]
        self._ending = threading.RLock()

    def _counts(self) -> list[int]:
        return [int(self.values[each]) for each in (counters.FORWARDS, counters.BACKWARDS, counters.UPDATES)]

    def _counted(self) -> list[int]:
        return [now - then for now, then in zip(self._counts(), self._before, strict=True)]

    def begin_if_alike(self, optimizer: Any) -> None:
        """After an update that the watchers have heard of."""
        is_alike = self._counted() == [1, 1, 1] and id(optimizer) == self.optimizer
        self._alike = self._alike + 1 if is_alike else 0
        self._before, self.optimizer = self._counts(), id(optimizer)
        settings = self._connection.settings
        if self._alike < _ALIKE or settings.max_steps or settings.trace_nan_from is not None:
            return
        if self._steps.takes_turns and self._ddp.finished and (spare := self._replicas.updates_to_spare()):
            self.reducer, self.until = self._ddp.finished, float(self._updates.count + spare)
            self.expects = "forward"

    def interrupt(self) -> None:
        """From any thread: the watchers will hear of the next update."""
        self.until = self._alike = 0

    def end(self) -> None:
        with self._ending:  # another thread may train something too, and no watcher must run ahead of catching up
            expected, self.expects = self.expects, None
            if expected:
                self._catch_up(expected)

    def _catch_up(self, expected: str) -> None:
        forwards, backwards, updates = self._counted()
        self._before = [count + updates for count in self._before]
        self._steps.catch_up(forwards, backwards)
        self._updates.catch_up(updates, is_due=expected == "update")
        self._replicas.catch_up(updates, is_called=expected != "forward", has_gradients=expected == "update")
        if expected != "forward" and (reducer := self.reducer()):
            self._ddp.forward(reducer)

    def transitions(self) -> list[Transition]:
        """Up to date, for any thread."""
        forwards, backwards, _ = self._counted() if self.expects else (0, 0, 0)
        return list(self._steps.transitions_after(forwards, backwards).values())
