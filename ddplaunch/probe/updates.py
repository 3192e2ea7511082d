"""Counts updates of the weights, and under `--max-steps` holds a rank that has made enough of them."""

import sys
import weakref
from collections.abc import Callable
from time import monotonic, sleep
from typing import Any

from ..protocol import counters
from .connection import Connection
from .cuda import Cuda

_LONGEST_HOLD = 10.0  # in case another rank needs this one to get there
_LAST_VALUES_WAIT = 2.0


class Updates:
    def __init__(self, connection: Connection, cuda: Cuda, on_update: Callable[[int], None]) -> None:
        self._connection, self._cuda, self._on_update = connection, cuda, on_update
        self.forget()

    def forget(self) -> None:
        self.count = 0
        self._is_due = self._is_hook_called = self._has_held = False
        self._witness: weakref.ref[Any] | None = None  # a parameter
        self._version = 0

    def optimizer_made(self, optimizer: Any, /, *_: Any, **__: Any) -> None:
        parameters = (each for group in getattr(optimizer, "param_groups", []) for each in group["params"])
        if witness := next(
            (weakref.ref(each) for each in parameters if each.requires_grad and not each.is_inference()), None
        ):
            self._witness, self._version = witness, witness()._version  # type: ignore[union-attr]

    def optimizer_stepped(self, _: Any) -> None:
        self._is_hook_called = True
        self._count()

    def backward_begins(self, *_: Any) -> None:
        if not self._is_hook_called:  # a compiled step calls no hook, and a script may have no optimizer
            witness = self._witness() if self._witness else None
            version = self._version + 1 if witness is None else witness._version
            if version != self._version:
                self._count()
            self._version = version
        self._is_due = True
        if 0 < self._connection.settings.max_steps <= self.count and not self._has_held:
            self._hold()

    def _count(self) -> None:
        """Once for each run of backward passes, however many optimizers step."""
        if not self._is_due or not self._connection.channel:
            return
        self._is_due, self.count = False, self.count + 1
        self._on_update(self.count)
        cuda = sys.modules["torch"].cuda
        if self.count == self._connection.settings.max_steps and cuda.is_initialized() and not self._cuda.capturing:
            cuda.synchronize()  # so far the host has only queued these steps, and they may never finish
            self._cuda.drain(_LAST_VALUES_WAIT)
        self._connection.page.values[counters.UPDATES] = self.count

    def _hold(self) -> None:
        """Until the launcher stops the job, so that every run gets equally far."""
        self._has_held, deadline, values = True, monotonic() + _LONGEST_HOLD, self._connection.page.values
        while monotonic() < deadline and not values[counters.SIGNAL_COMING]:
            values[counters.OWN_WORK] += 1
            sleep(0.01)
