"""The hooks that run in every step. Each has a short way for the routine (routine.py), or else calls the watchers.

A step pushes the probe out of the processor's caches, so that a call costs about 2 µs here, and each further object
1 µs. That is why they are written out, and why the short ways reach into the watchers. For the same reason the page is
given floats, and weak references are called from local names, for which Python has quicker ways. `scripts/bench checks`
times them. Outside `safely` they call only built-ins and what is marked `per_step`.

torch.compile traces into some of them, and must then see only the original. An exception keeps a wrapper's frame, so
each lets go of its arguments first.
"""

import functools
import sys
from math import isfinite
from threading import get_ident
from time import monotonic, time_ns
from typing import TYPE_CHECKING, Any

from ..protocol.counters import BACKWARDS, FORWARDS, LAST_WAS_FORWARD, LOSS, UPDATES
from .connection import is_from_signal_handler, per_step
from .patching import Callback
from .recent_batches import plain_parts
from .stacks import drop_catching_frame
from .timeline import AFTER_UPDATE, BACKWARD, BACKWARD_ENDS, BETWEEN_PASSES, DATA, FORWARD, OUTSIDE

if TYPE_CHECKING:
    from .probe import Probe


def next_index(probe: "Probe", original: Callback) -> Callback:
    routine, safely = probe.routine, probe.connection.safely

    @per_step
    @functools.wraps(original)
    def wrapper(iterator: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            indices = original(iterator, *args, **kwargs)
            reading, usual = routine.reading, routine.iterator
            if reading and iterator._num_yielded and usual() is iterator:  # none: it has begun again
                reading.indices_drawn(indices, iterator)
            else:
                safely(probe.indices_drawn, indices, iterator)
            return indices
        except BaseException as error:
            drop_catching_frame(error)
            del iterator
            raise

    return wrapper


def next_batch(probe: "Probe", original: Callback) -> Callback:
    routine, safely, timeline, cuda = probe.routine, probe.connection.safely, probe.timeline, probe.cuda
    recent, torch, tensor_class = probe.recent_batches, sys.modules["torch"], sys.modules["torch"].Tensor

    @per_step
    @functools.wraps(original)
    def wrapper(iterator: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(iterator)
        try:
            if cuda.mailbox and not (probe.nan.is_calm and cuda.mailbox.can_wait()):
                safely(probe.nan.batch_wanted)
            timeline.events.append((DATA, monotonic(), get_ident(), None))
            batch = original(iterator)
            reading, usual = routine.reading, routine.iterator
            parts = reading and usual() is iterator and plain_parts(batch, tensor_class)
            if reading and parts and torch.is_grad_enabled():
                indices = reading.indices_delivered(iterator)
                recent.kept.append((routine.values[BACKWARDS], indices, reading, parts))
                timeline.events.append((OUTSIDE, monotonic(), get_ident(), (reading, indices)))
            else:
                timeline.events.append((OUTSIDE, monotonic(), get_ident(), None))
                safely(probe.batch_drawn, batch, iterator)
            return batch
        except BaseException as error:
            drop_catching_frame(error)
            safely(timeline.enter, OUTSIDE)
            safely(probe.samplers.reading_ends, error, iterator)
            del iterator
            raise

    return wrapper


def prepare_for_forward(probe: "Probe", original: Callback) -> Callback:
    routine, safely, timing = probe.routine, probe.connection.safely, probe.timing

    @per_step
    @functools.wraps(original)
    def wrapper(reducer: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            usual = routine.reducer
            if routine.expects == "forward" and usual() is reducer:
                routine.expects = "backward"
                routine.values[FORWARDS] += 1.0
                routine.values[LAST_WAS_FORWARD] = 1.0
            else:
                safely(probe.forward_begins, reducer)
            if timing.is_marked:
                safely(timing.collective_begins)  # the broadcast of buffers
            return original(reducer, *args, **kwargs)
        except BaseException as error:
            drop_catching_frame(error)
            del reducer
            raise

    return wrapper


def run_ddp_forward(probe: "Probe", original: Callback) -> Callback:
    routine, safely, timeline, timing = probe.routine, probe.connection.safely, probe.timeline, probe.timing
    torch = sys.modules["torch"]

    @per_step
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        try:
            if routine.expects != "backward" or not args[0].require_backward_grad_sync:
                safely(probe.wrapper_called, *args, **kwargs)
            timeline.events.append((FORWARD, monotonic(), get_ident(), None))
            if timing.follows_collective:
                safely(timing.mark, "averaging")
            return original(*args, **kwargs)
        except BaseException as error:
            drop_catching_frame(error)
            safely(probe.caught.passed, error)
            del args, kwargs
            raise
        finally:
            timeline.events.append((BETWEEN_PASSES, monotonic(), get_ident(), None))
            if timing.is_marked:
                safely(timing.mark, "compute")

    return wrapper


def run_backward(probe: "Probe", original: Callback) -> Callback:
    routine, safely, timeline, nan, log = probe.routine, probe.connection.safely, probe.timeline, probe.nan, probe.log
    timing, tensor_class = probe.timing, sys.modules["torch"].Tensor
    dispatch_modes = sys.modules["torch"]._C._len_torch_dispatch_stack

    @per_step
    def count(outputs: Any) -> None:
        values, loss, number, is_on_gpu = routine.values, outputs[0], None, False
        if nan.is_calm and type(loss) is tensor_class and not dispatch_modes():
            try:
                number = loss.tolist() if loss.is_cpu and not loss.ndim else None  # tolist skips the dispatcher
                is_on_gpu = number is None and loss.is_cuda
            except Exception as error:
                if safely(is_from_signal_handler, error):
                    raise
        if type(number) is float and isfinite(number):
            nan.recent_losses.append(number)
            values[LOSS] = number
        elif not (is_on_gpu and safely(probe.steps.post_calm_loss, loss)):
            safely(probe.steps.read_outputs, outputs)
        log.backward_times.append(time_ns())
        routine.expects = "update"
        values[BACKWARDS] += 1.0
        values[LAST_WAS_FORWARD] = 0.0

    @per_step
    def has_every_gradient() -> bool:
        reducer = routine.reducer
        try:
            reducer()._check_reducer_finalized()
        except Exception as error:
            if safely(is_from_signal_handler, error):
                raise
            return False
        return True

    @per_step
    @functools.wraps(original)
    def wrapper(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if trains := routine.expects == "backward" and kwargs.get("accumulate_grad") and len(outputs) == 1:
                count(outputs)
            else:
                trains = safely(probe.backward_begins, outputs, *args, **kwargs)
            if not trains:
                return original(outputs, *args, **kwargs)
            timeline.events.append((BACKWARD, monotonic(), get_ident(), None))
            timing.follows_collective = False
            if timing.passes_to_spare > 0:
                timing.passes_to_spare -= 1
                result = original(outputs, *args, **kwargs)
                timeline.events.append((BACKWARD_ENDS, monotonic(), get_ident(), None))
            else:
                safely(timing.backward_begins, outputs)
                result = original(outputs, *args, **kwargs)
                timeline.events.append((BACKWARD_ENDS, monotonic(), get_ident(), None))
                safely(timing.backward_ends)
            if not (routine.expects == "update" and has_every_gradient()):
                safely(probe.backward_returned)
            return result
        except BaseException as error:
            drop_catching_frame(error)
            safely(probe.caught.passed_backward, error, **kwargs)
            del outputs, args, kwargs
            raise

    return wrapper


def optimizer_step_code(probe: "Probe", _: Callback) -> Callback:
    """In place of an empty method. torch's profiler reads `self` from any frame that runs this very code."""
    routine, safely, timeline, timing = probe.routine, probe.connection.safely, probe.timeline, probe.timing
    torch = sys.modules["torch"]

    @per_step
    def _optimizer_step_code(self: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        if routine.expects == "update" and id(self) == routine.optimizer and routine.values[UPDATES] < routine.until:
            routine.expects = "forward"
            routine.values[UPDATES] += 1.0
        else:
            safely(probe.optimizer_stepped, self)
        timeline.events.append((AFTER_UPDATE, monotonic(), get_ident(), None))
        if timing.is_marked:
            safely(timing.updated)

    return _optimizer_step_code
