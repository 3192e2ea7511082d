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
    def __init__(self, connection: Connection, cuda: Cuda, on_step: Callable[[Any], None]) -> None:
        """`on_step` hears of each optimizer that has stepped, or of None where that is unknown."""
        self._connection, self._cuda, self._on_step = connection, cuda, on_step
        self.forget()

    def forget(self) -> None:
        self.count = 0
        self._is_due = self._is_hook_called = self._has_held = False
        self._optimizer: weakref.ref[Any] | None = None  # the latest
        self._version: int | None = None

    def optimizer_made(self, optimizer: Any, /, *_: Any, **__: Any) -> None:
        self._optimizer, self._version = weakref.ref(optimizer), None

    def optimizer_stepped(self, optimizer: Any) -> None:
        self._is_hook_called = True
        self._on_step(optimizer)
        self._count()

    def catch_up(self, updates: int, *, is_due: bool) -> None:
        self.count, self._is_due = self.count + updates, is_due

    def backward_begins(self, *_: Any) -> None:
        if not self._is_hook_called and self._has_changed() and self._is_due:
            self._on_step(None)
            self._count()
        self._is_due = True
        if 0 < self._connection.settings.max_steps <= self.count and not self._has_held:
            self._hold()

    def _has_changed(self) -> bool:
        """A compiled step calls no hook. Without an optimizer, each backward pass has to count."""
        groups = getattr(self._optimizer() if self._optimizer else None, "param_groups", [])
        trained = (each for group in groups for each in group["params"] if each.requires_grad)
        witness = next((each for each in trained if not sys.modules["torch"].nn.parameter.is_lazy(each)), None)
        before, self._version = self._version, None if witness is None else witness._version
        return witness is None or before not in (None, self._version)

    def _count(self) -> None:
        """Once for each run of backward passes, however many optimizers step."""
        if not self._is_due or not self._connection.channel:
            return
        self._is_due, self.count = False, self.count + 1
        cuda = sys.modules["torch"].cuda
        if self.count == self._connection.settings.max_steps and cuda.is_initialized() and not self._cuda.capturing:
            cuda.synchronize()  # so far the host has only queued these steps, and they may never finish
            self._cuda.drain(_LAST_VALUES_WAIT)
        self._connection.page.values[counters.UPDATES] = self.count

    def _hold(self) -> None:
        """Until the launcher stops the job, so that every run gets equally far."""
        self._has_held, deadline, values = True, monotonic() + _LONGEST_HOLD, self._connection.page.values
        for is_coming in (False, True):  # before the launcher announces its signal, and until that has arrived
            while monotonic() < deadline and bool(values[counters.SIGNAL_COMING]) == is_coming:
                values[counters.OWN_WORK] += 1
                sleep(0.01)
