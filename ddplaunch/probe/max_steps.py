"""`--max-steps`: holds a rank that has made enough updates, until the launcher stops the job."""

import sys
from time import monotonic, sleep
from typing import Any

from ..protocol import counters
from ..protocol.observations import StepLimit
from .connection import Connection
from .tensors.gate import Gate
from .windows import Window, Windows

_LONGEST_HOLD = 10.0  # seconds; limited, since another rank may need this one to reach its last step
_LAST_VALUES_WAIT = 2.0


class MaxSteps:
    """Holds the training thread at the first backward pass beyond the limit of updates."""

    def __init__(self, connection: Connection, windows: Windows, gate: Gate) -> None:
        self._values, self._windows, self._gate = connection.page.values, windows, gate
        self._connection, self._own = connection, list[Window]()
        self._plan(connection.settings.max_steps)

    def _plan(self, limit: int) -> None:
        self.limit = limit
        for window in self._own:
            self._windows.remove(window)
        self._holding = Window([range(limit, sys.maxsize)], on_backward=self.hold)
        self._own = [Window([range(limit - 1, limit)], on_update=self._finish_last_update), self._holding]
        for window in self._own:
            self._windows.add(window)

    def stop_at(self, limit: int) -> None:
        """Move the limit. A rehearsal learns only on the way how far it must go."""
        self._plan(limit)
        self._connection.send(StepLimit(limit))

    def _finish_last_update(self, _: Any) -> None:
        """Wait for the GPU: so far the host has only queued the last steps, and they may never finish."""
        self._windows.on_wrap_up()
        cuda = sys.modules["torch"].cuda
        if cuda.is_initialized() and self._gate.is_open:
            cuda.synchronize()
            self._gate.drain(_LAST_VALUES_WAIT)

    def hold(self, _: Any = None) -> None:
        """Wait for the launcher's signal, so that every run gets equally far."""
        self._windows.remove(self._holding)
        deadline = monotonic() + _LONGEST_HOLD
        for is_coming in (False, True):  # before the launcher announces its signal, and until that has arrived
            while monotonic() < deadline and bool(self._values[counters.SIGNAL_COMING]) == is_coming:
                self._values[counters.OWN_WORK] += 1
                sleep(0.01)
