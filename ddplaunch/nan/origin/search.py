"""Looks for where a NaN was born. What it finds is only ever added to a verdict.

A search reads tensors that the script has not handed over, so its callers ask for one only in a job that is lost or
leaving, under `--trace-nan`, and at the few NaN losses that nan/watch.py names.
"""

import math
import sys
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from ... import debug_log
from ...origins import is_user_file
from ...probe import stacks
from ...probe.postmortem.names import modules_in_sight, names_by_id
from ...probe.probe import Probe
from ...probe.tensors.gate import readable_one
from ...probe.torch_api import private
from ...probe.torch_api.autograd import number_of
from ...probe.windows import Window
from ...protocol import counters
from ...protocol.nan_origin import Origin
from ...protocol.probe import NanTraced
from . import graph
from .samples import bad_sample, indices_of

_LONGEST_SEARCH = 3.0
_GPU_READ_LIMIT = 0.2
_KEPT_ORIGINS = 8


class NanOrigins:
    """Searches for the origins of NaN losses, and keeps the latest. `examine` searches only if the gate is open."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._connection, self._loaders = probe, probe.connection, probe.loaders
        self._found: deque[Origin] = deque(maxlen=_KEPT_ORIGINS)
        self._traced: NanTraced | None = None
        self.tracer: Any = None
        if (start := probe.connection.settings.trace_nan_from) is not None:
            events = dict.fromkeys(("on_optimizer", "on_forward", "on_backward", "on_update"), self._trace_if_due)
            self._before_tracing = Window([range(max(start - 1, 0), sys.maxsize)], **events)
            probe.windows.add(self._before_tracing)

    @property
    def _now(self) -> tuple[int, int]:
        """The step whose forward pass this is, and the updates so far."""
        return int(self._connection.page.values[counters.BACKWARDS]), self._probe.windows.updates

    def update_of(self, step: int) -> int | None:
        """The number of updates before that step, if it is recent."""
        now, updates = self._now
        before = [*self._probe.step.updates_before, updates]
        return before[step - now - 1] if 0 <= now - step < len(before) else None

    def of_step(self, step: int) -> Origin:
        """The origin found in `step`; failing that, one found in a later step, whose weights were still good."""
        found = [origin for origin in self._found if origin.step >= step]
        telling = next((origin for origin in found if origin.kind != "unknown"), None)
        telling = telling or next((origin for origin in found if origin.step == step), None)
        return telling or Origin("unknown", step, self.update_of(step) or 0, batch=indices_of(self._loaders, step))

    def examine(self, step: int, loss: Any = None, value: float = math.nan, *, is_current: bool) -> bool:
        """Search for the origin of the step's NaN. Return False if there was nothing to add.

        `loss` is given while its graph is there, and `is_current` while the script is in that step.
        """
        is_known = any(origin.kind != "unknown" or loss is None for origin in self._found if origin.step == step)
        if is_known or not self._probe.gate.is_open:
            return False
        self._found.append(self._search(step, loss, value, stacks.walk(sys._getframe()) if is_current else []))
        return True

    def examine_reported(self, loss: Any) -> None:
        """Search now, if a loss given to `report()` is NaN and still has its graph: such a loss ends the job."""
        tensor = readable_one(loss)
        is_at_hand = tensor is not None and tensor.is_cpu and tensor.numel() == 1 and tensor.grad_fn is not None
        if is_at_hand and tensor.detach().isnan() and graph.is_unspent(tensor):
            self.examine(self._now[0], tensor, is_current=True)

    def _search(self, step: int, loss: Any, value: float, stack: stacks.LiveStack) -> Origin:
        origin = Origin("unknown", step, self.update_of(step) or 0)
        try:
            with private.no_function_modes(), private.no_dispatch_modes():
                origin.batch, origin.sample = indices_of(self._loaders, step), bad_sample(self._loaders, step, stack)
                if getattr(loss, "grad_fn", None) is not None:
                    names = names_by_id(modules_in_sight(self._probe.models.modules(), stack))
                    found = graph.search(loss, value, names, monotonic() + _LONGEST_SEARCH)
                    origin.operation, origin.infinity, origin.parameter = found
        except Exception:  # the search may run out of time or of memory
            debug_log.swallowed("searching for a NaN's origin")
        # A label may be NaN to say that it is missing, so an operation that explains the NaN comes first.
        culprit = origin.infinity or origin.operation
        is_explained = culprit and not culprit.was_given_it and all(operand.is_finite for operand in culprit.inputs)
        if culprit and is_explained and culprit.is_certain:
            origin.sample = None
        if origin.sample and not (culprit and is_explained and culprit.is_risky):
            origin.kind, origin.operation, origin.infinity = "sample", None, None
        elif origin.operation or origin.parameter:
            origin.kind = "forward" if origin.operation else "weights"
        return origin

    def at_exit(self, stack: stacks.LiveStack) -> Origin | None:
        """Find the origin for a script that checks its loss, and leaves before the backward pass."""
        own = [frame for frame, _ in stack if is_user_file(frame.f_code.co_filename)][-3:]
        values = [value for frame in own for value in stacks.variables_of(frame).values()]
        tensors = map(readable_one, values)
        losses = [
            tensor for tensor in tensors if tensor is not None and tensor.numel() == 1 and tensor.grad_fn is not None
        ]
        loss = max(losses, key=lambda tensor: number_of(tensor.grad_fn), default=None)
        read: list[float] = []
        if loss is not None:
            self._probe.gate.read([loss], read.extend)
            self._probe.gate.drain(_GPU_READ_LIMIT)  # a GPU that is stuck is not waited for
        if all(map(math.isfinite, read)):
            return None
        if self.tracer:
            self.tracer.loss_used(loss)
        step = self._now[0]
        return self._search(step, loss, read[0], stack) if graph.is_unspent(loss) else self.of_step(step - 1)

    # ---- Under --trace-nan

    def _trace_if_due(self, *_: Any) -> None:
        probe = self._probe
        if probe.windows.updates < (self._connection.settings.trace_nan_from or 0) or not self._connection.channel:
            return
        from .trace import Tracer, can_begin  # this module imports torch

        if threading.current_thread() is threading.main_thread() and can_begin():
            probe.windows.remove(self._before_tracing)
            self.tracer = Tracer(self._connection, probe.shield, probe.gate, self._was_traced)
            probe.patcher.install(self.tracer.hooks())
            self.tracer.begin()
            probe.shield.hide_from_compiler(sys.modules["torch"])

    def _was_traced(self, loss: Any, describe: Callable[[], Origin]) -> None:
        """Report the first origin of each update. An overflow under a scaler gives way to any other origin."""
        (step, update), earlier = self._now, self._traced
        is_in_backward = loss is None
        step -= is_in_backward
        if earlier and (
            earlier.origin.step == step or (earlier.origin.update == update and not earlier.may_be_overflow)
        ):
            return
        origin = describe()
        origin.step, origin.update, origin.batch = step, update, indices_of(self._loaders, step)
        first = origin.infinity or origin.operation
        if first and (first.was_given_it or (is_in_backward and any(operand.has_nan for operand in first.inputs))):
            origin.sample = bad_sample(self._loaders, step, [] if is_in_backward else stacks.walk(sys._getframe()))
            origin.kind = "sample" if origin.sample else origin.kind
        self._traced = NanTraced(origin, may_be_overflow=is_in_backward and self._probe.losses.has_scaler)
        is_passed_on = first is not None and first.was_given_it and not origin.sample
        follows_earlier = earlier is not None and update <= earlier.origin.update + 1
        if origin.kind != "weights" and not (is_passed_on and follows_earlier):
            self._connection.send(self._traced)
