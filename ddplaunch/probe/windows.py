"""Runs a check's callbacks only in the updates that it has asked for. Between those, a hook tests one empty list."""

import sys
import threading
from collections.abc import Iterable
from typing import Any

from .shield import Callback, Shield

ALWAYS = (range(sys.maxsize),)


class Window:
    """Callbacks that run while the count of updates is in one of the ranges, which ascend and may go on for ever.

    Each callback is given under the name of its event, which are the attributes of `Windows`.
    """

    def __init__(self, updates: Iterable[range], **callbacks: Callback) -> None:
        self.callbacks = callbacks
        self.is_open = False
        self._later = iter(updates)
        self._current: range | None = range(0)

    def move_to(self, updates: int) -> int | None:
        """Returns the number of updates at which it next opens or closes; None if it never will again."""
        while self._current is not None and updates >= self._current.stop:
            self._current = next(self._later, None)
        self.is_open = self._current is not None and updates in self._current
        if self._current is None:
            return None
        return self._current.stop if self.is_open else self._current.start


class Listeners(list[Callback]):
    """The callbacks of the open windows for one event. A fault in one leaves the others on."""

    def __init__(self, shield: Shield) -> None:
        self._shield = shield

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        for callback in self.copy():
            self._shield.safely(callback, *args, **kwargs)


class Windows:
    """Calls the open windows' callbacks at each event. Any thread may add or remove a window.

    Whoever raises `updates` must then call `update_made`, once the count has reached `due`.
    """

    def __init__(self, shield: Shield) -> None:
        # These events come in every step. Ask for them only in short windows.
        self.on_batch = Listeners(shield)  # (Batch, what the loader gave)
        self.on_forward = Listeners(shield)  # (Model, its inputs), before the wrapper's own collectives
        self.on_module_call = Listeners(shield)  # (DDP, *its inputs), after the wrapper's own collectives
        self.on_backward = Listeners(shield)  # (outputs), before the pass is counted
        self.on_outputs = Listeners(shield)  # (outputs, step, the loss or None), once they are being read
        self.on_loss = Listeners(shield)  # (step, number, site, whether it is the one loss), late from a GPU
        self.on_backward_end = Listeners(shield)
        self.on_step = Listeners(shield)  # (optimizer), for each that steps
        self.on_update = Listeners(shield)  # (optimizer or None), once however many of them step
        self.on_collective = Listeners(shield)
        # These events are rare, so their window may be open always.
        self.on_model = Listeners(shield)  # (Model), when it is wrapped
        self.on_optimizer = Listeners(shield)  # (optimizer), when it is made
        self.on_epoch = Listeners(shield)  # (LoaderEpoch, its iterator), at its first batch
        self.on_epoch_end = Listeners(shield)  # (LoaderEpoch), when it has no more batches
        self.on_bad_loss = Listeners(shield)  # before `on_loss`, for a number that is not finite
        self.on_scale = Listeners(shield)  # (the scaler's id, whether it has dropped a step), at a change
        self.on_forwards_only = Listeners(shield)  # (count), after many forward passes with no backward pass
        self.on_save = Listeners(shield)  # (path, whether the save writes that one file anew)
        self.on_wrap_up = Listeners(shield)  # the script ends, leaves its group, or is at --max-steps
        self.on_end = Listeners(shield)  # after a script that has succeeded, once all numbers have arrived
        self._listeners: dict[str, Listeners] = dict(vars(self))

        self.updates = 0
        self.due = self._next_change = sys.maxsize  # the number of updates from which `update_made` must be called
        self._windows: list[Window] = []
        self._lock = threading.RLock()  # a late loss may open a window from the probe's thread

    def add(self, window: Window) -> None:
        with self._lock:
            if window not in self._windows:
                self._windows.append(window)
                self._arrange()

    def replace(self, old: Window, new: Window) -> None:
        with self._lock:
            self._windows = [*(other for other in self._windows if other is not old), new]
            old.is_open = False
            self._arrange()

    def remove(self, window: Window) -> None:
        with self._lock:
            self._windows = [other for other in self._windows if other is not window]
            window.is_open = False
            self._arrange()

    def update_made(self, optimizer: Any) -> None:
        """Announce an update, and open or close the windows that are due. Raise `updates` first."""
        self.on_update(optimizer)
        with self._lock:
            if self.updates >= self._next_change:
                self._arrange()

    def _arrange(self) -> None:
        changes = {window: window.move_to(self.updates) for window in self._windows}
        self._windows = [window for window, change in changes.items() if change is not None]
        wanted: dict[str, list[Callback]] = {name: [] for name in self._listeners}
        for window in self._windows:
            if window.is_open:
                for name, callback in window.callbacks.items():
                    wanted[name].append(callback)
        for name, callbacks in wanted.items():
            self._listeners[name][:] = callbacks
        self._next_change = min(filter(None, changes.values()), default=sys.maxsize)
        self.due = 0 if self.on_update else self._next_change
