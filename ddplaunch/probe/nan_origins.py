"""Looks for where a NaN was born, once there is one. What it finds is only ever added to a verdict."""

import math
import sys
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

from .. import debug_log
from ..origins import is_user_file
from ..protocol import counters
from ..protocol.nan_origin import Origin
from ..protocol.probe import NanTraced
from . import nan_graph, stacks
from .connection import Connection
from .cuda import Cuda, plain_tensor
from .recent_batches import RecentBatches

if TYPE_CHECKING:
    from .nan_trace import Tracer

_LONGEST_SEARCH = 3.0
_SHARE_FOR_SEARCHES = 0.003  # a healthy job may have NaN losses all the time
_FREE_SEARCHES = 4
_GPU_READ_LIMIT = 0.2
_KEPT_STEPS, _KEPT_ORIGINS = 1024, 8


class NanOrigins:
    def __init__(
        self, connection: Connection, cuda: Cuda, batches: RecentBatches, hook_tracer: Callable[["Tracer"], object]
    ) -> None:
        self._connection, self._cuda, self._batches, self._hook_tracer = connection, cuda, batches, hook_tracer
        self.tracer: Tracer | None = None
        self.has_scaler = False
        self.forget()

    def forget(self) -> None:
        self._found: deque[Origin] = deque(maxlen=_KEPT_ORIGINS)
        self._updates: deque[tuple[int, int]] = deque(maxlen=_KEPT_STEPS)  # by each step
        self._searches, self._affordable_at = 0, 0.0
        self._traced: NanTraced | None = None

    @property
    def _now(self) -> tuple[int, int]:
        """The step whose forward pass this is, and the updates so far."""
        values = self._connection.page.values
        return int(values[counters.BACKWARDS]), int(values[counters.UPDATES])

    def backward_begins(self) -> None:
        self._updates.append(self._now)
        if self._connection.settings.trace_nan_from is not None:
            self.trace_if_due()

    def update_of(self, step: int) -> int | None:
        now, updates = self._now
        if step >= now:
            return updates if step == now else None
        # The steps that are missing were routine, with an update each.
        return next((each + step - then for then, each in reversed(list(self._updates)) if then <= step), None)

    def of_step(self, step: int) -> Origin:
        """Or of a later one, since the weights were still good wherever a search was made."""
        found = [origin for origin in self._found if origin.step >= step]
        telling = next((origin for origin in found if origin.kind != "unknown"), None)
        telling = telling or next((origin for origin in found if origin.step == step), None)
        return telling or Origin("unknown", step, self.update_of(step) or 0, batch=self._batches.indices_of(step))

    # ---- By default

    def examine(self, step: int, loss: Any = None, value: float = math.nan, *, is_current: bool) -> bool:
        """`loss` is given while its graph is there, and `is_current` while the script is in that step.

        False if there was nothing to add, or no time for it.
        """
        began, earlier = monotonic(), [each for each in self._found if each.step == step]
        is_known = any(each.kind != "unknown" or loss is None for each in earlier)
        if is_known or began < self._affordable_at or threading.current_thread() is not threading.main_thread():
            return False
        self._found.append(self._search(step, loss, value, stacks.walk(sys._getframe()) if is_current else []))
        self._searches, cost = self._searches + 1, monotonic() - began
        if self._searches >= _FREE_SEARCHES:
            self._affordable_at = began + cost / _SHARE_FOR_SEARCHES
        return True

    def examine_reported(self, loss: Any) -> None:
        tensor = plain_tensor(loss)
        is_at_hand = tensor is not None and tensor.is_cpu and tensor.numel() == 1 and tensor.grad_fn is not None
        if is_at_hand and tensor.detach().isnan() and nan_graph.is_unspent(tensor):
            self.examine(self._now[0], tensor, is_current=True)

    def _search(self, step: int, loss: Any, value: float, stack: stacks.LiveStack) -> Origin:
        origin = Origin("unknown", step, self.update_of(step) or 0)
        try:
            origin.batch, origin.sample = self._batches.indices_of(step), self._batches.bad_sample(step, stack)
            if getattr(loss, "grad_fn", None) is not None:
                found = nan_graph.search(loss, value, monotonic() + _LONGEST_SEARCH)
                origin.operation, origin.infinity, origin.parameter = found
        except Exception:  # out of time or of memory, say
            debug_log.swallowed("searching for a NaN's origin")
        # A label may be NaN to say that it is missing, so an operation that explains the NaN comes first.
        culprit = origin.infinity or origin.operation
        is_explained = culprit and not culprit.was_given_it and all(each.is_finite for each in culprit.inputs)
        if culprit and is_explained and culprit.is_certain:
            origin.sample = None
        if origin.sample and not (culprit and is_explained and culprit.is_risky):
            origin.kind, origin.operation, origin.infinity = "sample", None, None
        elif origin.operation or origin.parameter:
            origin.kind = "forward" if origin.operation else "weights"
        return origin

    def at_exit(self, stack: stacks.LiveStack) -> Origin | None:
        """For a script that checks its loss, and leaves before the backward pass."""
        own = [frame for frame, _ in stack if is_user_file(frame.f_code.co_filename)][-3:]
        values = [value for frame in own for value in stacks.variables_of(frame).values()]
        tensors = (plain_tensor(value) for value in values if "torch" in type(value).__module__)
        losses = [each for each in tensors if each is not None and each.numel() == 1 and each.grad_fn is not None]
        loss = max(losses, key=lambda each: each.grad_fn._sequence_nr(), default=None)
        read: list[float] = []
        # A GPU that is stuck is not waited for.
        if not (self._cuda.read(loss, read.append) and self._cuda.drain(_GPU_READ_LIMIT)) or all(
            map(math.isfinite, read)
        ):
            return None
        if self.tracer:
            self.tracer.loss_used(loss)
        step = self._now[0]
        return self._search(step, loss, read[0], stack) if nan_graph.is_unspent(loss) else self.of_step(step - 1)

    # ---- Under --trace-nan

    def trace_if_due(self, uncounted: int = 0) -> None:
        """`uncounted` is an update that is being made."""
        start = self._connection.settings.trace_nan_from
        if start is None or self.tracer or self._now[1] + uncounted < start or not self._connection.channel:
            return
        from .nan_trace import Tracer, can_begin

        if threading.current_thread() is threading.main_thread() and can_begin():
            self.tracer = Tracer(self._connection, self._cuda, self._was_traced)
            self._hook_tracer(self.tracer)
            self.tracer.begin()

    def _was_traced(self, loss: Any, describe: Callable[[], Origin]) -> None:
        """The first of each update is told. An overflow under a scaler gives way to anything else."""
        (step, update), earlier = self._now, self._traced
        is_in_backward = loss is None
        step -= is_in_backward
        if earlier and (
            earlier.origin.step == step or (earlier.origin.update == update and not earlier.may_be_overflow)
        ):
            return
        origin = describe()
        origin.step, origin.update, origin.batch = step, update, self._batches.indices_of(step)
        first = origin.infinity or origin.operation
        if first and (first.was_given_it or (is_in_backward and any(each.has_nan for each in first.inputs))):
            origin.sample = self._batches.bad_sample(step, [] if is_in_backward else stacks.walk(sys._getframe()))
            origin.kind = "sample" if origin.sample else origin.kind
        self._traced = NanTraced(origin, may_be_overflow=is_in_backward and self.has_scaler)
        is_passed_on = origin.kind == "weights" or (first is not None and first.was_given_it and not origin.sample)
        if not (is_passed_on and earlier and update <= earlier.origin.update + 1) and origin.kind != "weights":
            self._connection.send(self._traced)
