"""The hooks that run in every step. Each has a short way for the routine (routine.py), or else calls the watchers.

A step pushes the probe out of the processor's caches, so that a call costs about 2 µs here, and each further object
1 µs. That is why they are written out, and why the short ways reach into the watchers. `scripts/bench checks` times
them. Outside `safely` they call only built-ins and what is marked `per_step`.

torch.compile traces into some of them, and must then see only the original. An exception keeps a wrapper's frame, so
each lets go of its arguments first.
"""

import functools
import sys
from math import isfinite
from time import time_ns
from typing import TYPE_CHECKING, Any

from ..protocol.counters import BACKWARDS, FORWARDS, LAST_WAS_FORWARD, LOSS, UPDATES
from .connection import is_from_signal_handler, per_step
from .patching import Callback
from .recent_batches import plain_parts
from .stacks import drop_catching_frame
from .timeline import AFTER_UPDATE, BACKWARD, BETWEEN_PASSES, DATA, FORWARD, OUTSIDE

if TYPE_CHECKING:
    from .probe import Probe


def next_index(probe: "Probe", original: Callback) -> Callback:
    routine, safely = probe.routine, probe.connection.safely

    @per_step
    @functools.wraps(original)
    def wrapper(iterator: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            indices = original(iterator, *args, **kwargs)
            reading = routine.reading
            if reading and iterator._num_yielded and reading.iterator() is iterator:  # none: it has begun again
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
            timeline.enter(DATA)
            batch = original(iterator)
            is_main_thread, reading = timeline.enter(OUTSIDE), routine.reading
            parts = reading and reading.iterator() is iterator and plain_parts(batch, tensor_class)
            if reading and parts and torch.is_grad_enabled():
                indices = reading.indices_delivered(iterator)
                recent.kept.append((int(routine.values[BACKWARDS]), indices, reading, parts))
                if is_main_thread and timeline.reading is reading and type(indices) is list:
                    timeline.drawn += len(indices)
            else:
                safely(probe.batch_drawn, batch, iterator)
            return batch
        except BaseException as error:
            drop_catching_frame(error)
            timeline.enter(OUTSIDE)
            safely(probe.samplers.reading_ends, error, iterator)
            del iterator
            raise

    return wrapper


def prepare_for_forward(probe: "Probe", original: Callback) -> Callback:
    routine, safely, timeline = probe.routine, probe.connection.safely, probe.timeline

    @per_step
    @functools.wraps(original)
    def wrapper(reducer: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if routine.expects == "forward" and routine.reducer() is reducer:
                routine.expects = "backward"
                routine.values[FORWARDS] += 1
                routine.values[LAST_WAS_FORWARD] = 1
            else:
                safely(probe.forward_begins, reducer)
            if timeline.is_timed and timeline.marks:
                safely(timeline.collective_begins)  # the broadcast of buffers
            return original(reducer, *args, **kwargs)
        except BaseException as error:
            drop_catching_frame(error)
            del reducer
            raise

    return wrapper


def run_ddp_forward(probe: "Probe", original: Callback) -> Callback:
    routine, safely, timeline, torch = probe.routine, probe.connection.safely, probe.timeline, sys.modules["torch"]

    @per_step
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        try:
            if routine.expects != "backward" or not args[0].require_backward_grad_sync:
                safely(probe.wrapper_called, *args, **kwargs)
            if timeline.enter(FORWARD) and timeline.follows_collective:
                safely(timeline.mark, "averaging")
            return original(*args, **kwargs)
        except BaseException as error:
            drop_catching_frame(error)
            safely(probe.caught.passed, error)
            del args, kwargs
            raise
        finally:
            if timeline.enter(BETWEEN_PASSES) and timeline.is_timed and timeline.marks:
                safely(timeline.mark, "compute")

    return wrapper


def run_backward(probe: "Probe", original: Callback) -> Callback:
    routine, safely, timeline, nan, log = probe.routine, probe.connection.safely, probe.timeline, probe.nan, probe.log
    tensor_class = sys.modules["torch"].Tensor

    @per_step
    def count(outputs: Any) -> None:
        values, loss, number, is_on_gpu = routine.values, outputs[0], None, False
        if nan.is_calm and type(loss) is tensor_class:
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
        values[BACKWARDS] += 1
        values[LAST_WAS_FORWARD] = 0

    @per_step
    def has_every_gradient() -> bool:
        try:
            routine.reducer()._check_reducer_finalized()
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
            timeline.backward_begins(outputs)
            result = original(outputs, *args, **kwargs)
            timeline.backward_ends()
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
    routine, safely, timeline, torch = probe.routine, probe.connection.safely, probe.timeline, sys.modules["torch"]

    @per_step
    def _optimizer_step_code(self: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        if routine.expects == "update" and id(self) == routine.optimizer and routine.values[UPDATES] < routine.until:
            routine.expects = "forward"
            routine.values[UPDATES] += 1
        else:
            safely(probe.optimizer_stepped, self)
        is_in_backward = timeline.stretch == BACKWARD  # an optimizer for each parameter, in its hook
        if not is_in_backward and timeline.enter(AFTER_UPDATE) and timeline.is_timed and timeline.marks:
            safely(timeline.mark, "compute")

    return _optimizer_step_code
