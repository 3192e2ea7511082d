"""Receives the numbers that the script passes to backward. From a GPU they come some steps late, on any thread."""

import math
import sys
import weakref
from collections import deque
from typing import Any

from ..protocol import counters, ring
from .connection import Connection
from .stacks import Site
from .torch_api import private
from .windows import Windows

_KEPT = 200


class Losses:
    """The recent losses and the scalers' scales. The gate calls the `*_arrived` methods, on any thread."""

    def __init__(self, connection: Connection, windows: Windows) -> None:
        self._ring, self._values, self._windows = connection.ring, connection.page.values, windows
        self.recent: deque[float] = deque(maxlen=_KEPT)  # none of them is NaN
        self.read_until, self.finite_until = 0, -1  # the last step whose loss was read, and was finite
        self.calls_of_grad = 0  # counts the passes of a script that trains without backward
        self.scalers: list[weakref.ref[Any]] = []
        self.host_scale = 1.0  # DeepSpeed's loss scale, which is not a tensor
        self._scales: dict[int, float] = {}

    @property
    def passes(self) -> int:
        """The number of backward passes that have begun."""
        return int(self._values[counters.BACKWARDS]) or self.calls_of_grad

    @property
    def has_scaler(self) -> bool:
        return self.host_scale != 1 or bool(self.scalers)

    def scaler_made(self, scaler: Any, /, *_: Any, **__: Any) -> None:
        if hasattr(scaler, "is_enabled") and scaler.is_enabled():
            self.scalers.append(weakref.ref(scaler, self.scalers.remove))
            self._scales.pop(id(scaler), None)

    def scaled_on_host(self, scaler: Any, /, *_: Any, **__: Any) -> None:
        self.host_scale = float(scaler.cur_scale)

    def scales_on(self, device: Any) -> dict[int, Any]:
        """The scales that can be read with a number on this device, by the id of their scaler."""
        scales = {}
        for reference in self.scalers:
            scale: Any = private.scale_of(scaler) if (scaler := reference()) is not None else None
            if type(scale) is sys.modules["torch"].Tensor and scale.device == device:
                scales[id(scaler)] = scale
        return scales

    def loss_arrived(
        self, step: int, site: list[Site], scalers: list[int], divisor: float, numbers: list[float]
    ) -> None:
        """`numbers` are the loss as it was passed to backward, and the scales of those scalers."""
        loss, *scales = numbers
        if scales:
            self.scales_arrived(scalers, scales)
            divisor *= scales[-1] or 1.0
        loss /= divisor
        self._ring.append(ring.LOSS, count=step, value=loss)
        self.read_until = step
        if math.isfinite(loss):
            self.finite_until = step
        else:
            self._windows.on_bad_loss()
        if not math.isnan(loss):
            self.recent.append(loss)
        if self._windows.on_loss:
            self._windows.on_loss(step, loss, site, True)

    def outputs_arrived(self, step: int, site: list[Site], summaries: list[float]) -> None:
        """Record a backward pass that starts from several outputs, which may hold NaN where it does no harm."""
        self.read_until, total = step, sum(summaries, 0.0)
        if math.isfinite(total):
            self.finite_until = step
        elif math.isnan(total):
            self._windows.on_bad_loss()
        self._windows.on_loss(step, total, site, False)

    def scales_arrived(self, scalers: list[int], scales: list[float]) -> None:
        for scaler, scale in zip(scalers, scales, strict=True):
            previous, self._scales[scaler] = self._scales.get(scaler, scale), scale
            if scale != previous or not scale:
                self._windows.on_scale(scaler, scale <= previous)
