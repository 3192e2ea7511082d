"""A ring of events in the shared page. A rank's hooks append to it, and the supervisor folds it.

The writer never waits. If it laps the reader, the reader gets one GAP in place of the events that were overwritten.
"""

import itertools
import struct
from threading import get_ident, main_thread
from time import monotonic
from typing import Any, NamedTuple

(
    GAP,
    BATCH,  # subject: its epoch; count: its samples; detail: the loader's workers; value: when it was asked for
    FORWARD,  # subject: the model; count: all passes so far; detail: its site; value: 1 under DDP
    UNAVERAGED_FORWARD,  # a forward pass with gradients, under `no_sync`
    BACKWARD,  # as FORWARD, but its value is the updates so far
    GRADIENTS_COMPUTED,  # only in a timed backward pass, before it waits for the peers
    BACKWARD_ENDS,  # subject: 1 on a GPU
    LOSS,  # count: its step; value: the loss
    REPORTED_LOSS,  # as LOSS, but from `ddplaunch.report`
    SAVE,  # value: when it began
    STACK_SAMPLE,  # subject: what was seen; count: 1 if it stands for a GPU; detail: its site; value: its seconds
) = range(11)


class Event(NamedTuple):
    kind: int
    at: float
    subject: int = 0
    count: int = 0  # type: ignore[assignment]
    detail: int = 0
    value: float = 0.0
    is_main_thread: bool = True


SLOTS = 16_384
_SLOT = struct.Struct("=BdIQId?6xQ")  # the last field numbers the event, and is written last
SIZE = SLOTS * _SLOT.size
# A signal handler can raise after a number is taken and before its event is written. So many later events show that.
_OVERTAKEN_BY = 8


class Writer:
    """Appends events to the ring, from any thread. It numbers them itself, so a ring takes only one Writer."""

    def __init__(self, memory: memoryview) -> None:
        self._memory, self._numbers = memory, itertools.count(1)
        self._main_thread = main_thread().ident

    def append(self, kind: int, subject: int = 0, count: int = 0, detail: int = 0, value: float = 0.0) -> None:
        number, is_main_thread = next(self._numbers), get_ident() == self._main_thread
        offset = number % SLOTS * _SLOT.size
        _SLOT.pack_into(self._memory, offset, kind, monotonic(), subject, count, detail, value, is_main_thread, number)


class Reader:
    """Reads the ring in the supervisor, and remembers how far it has got."""

    def __init__(self, memory: memoryview) -> None:
        self._memory, self._next = memory, 1

    def _slot(self, number: int) -> tuple[Any, ...]:
        return _SLOT.unpack_from(self._memory, number % SLOTS * _SLOT.size)

    def read(self) -> list[Event]:
        """The events since the last call, oldest first."""
        events: list[Event] = []
        while len(events) < SLOTS:
            if self._slot(self._next)[-1] < self._next:
                if self._slot(self._next + _OVERTAKEN_BY)[-1] < self._next:
                    break
                self._next += 1
                continue
            *values, number = self._slot(self._next)  # again, since only now is the slot known to be written
            if number != self._next:
                events.append(Event(GAP, values[1]))
            if number:  # a slot that is being overwritten reads as zeros
                events.append(Event(*values))
            self._next = max(number, self._next) + 1
        return events
