"""Times the main thread exactly, by the stretches between our hooks. time_samples.py divides each stretch further."""

import sys
from functools import partial
from threading import get_ident, main_thread
from time import monotonic
from typing import Any

from ..protocol import counters
from ..protocol.time_split import Use
from .connection import Connection, per_step
from .cuda import Cuda
from .device_marks import DeviceMarks
from .loaders import Reading

STRETCHES = OUTSIDE, DATA, FORWARD, BETWEEN_PASSES, BACKWARD, AFTER_UPDATE, SAVING = range(7)
START_UP = 2  # backward passes, in which torch and DDP set themselves up

# After these first steps only some are timed closely, so that it costs the same share of a short step as of a long one.
_ALL_TIMED_ON_CPU, _ALL_TIMED_ON_GPU = 128, 1000
_PERIOD_ON_CPU, _PERIOD_ON_GPU = 1.0, 0.1
_EVALUATING_AFTER = 0.3  # seconds: several of the longest steps that may go untimed on a GPU
_LEAST_SHARE = 0.001  # a script's tests may freeze the clock
_RUN_ON_GPU = 16  # steps in a row, since the GPU is some steps behind
_GOLDEN = 0.6180339887  # spreads them evenly, and locks onto no rhythm of the script's


class Timeline:
    def __init__(self, connection: Connection, cuda: Cuda) -> None:
        self._connection, self._cuda = connection, cuda
        self.forget()

    def forget(self) -> None:
        self._main_thread = main_thread().ident
        self.seconds = [0.0 for _ in STRETCHES]
        self.settled = self.seconds.copy()  # as they were when the latest backward pass ended
        self.stretch, self.since = OUTSIDE, monotonic()
        self.passes = self.updates_before = self.samples = 0
        self.timed_passes, self.timed_compute = 0, 0.0  # on the CPU: of backward passes, before the wait for peers
        self.marks: DeviceMarks | None = None
        self.is_timed, self.timed_share = False, 1.0
        self.follows_collective = self.has_wrapper = False
        self.workers: int | None = None  # of the loader that is trained on
        self._began = self._stepped_at = 0.0
        self._prehook: Any = None
        self._last_timed = self._next_timed = START_UP - 1
        self.reading: Reading | None = None  # the latest to give a batch
        self.drawn = 0  # samples from it, since the latest backward pass
        self._trained_on: Reading | None = None

    @per_step
    def enter(self, stretch: int) -> bool:
        if get_ident() != self._main_thread:
            return False
        now = monotonic()
        self.seconds[self.stretch] += now - self.since
        self.stretch, self.since = stretch, now
        return True

    def mark(self, work_before_it: Use) -> None:
        self.follows_collective = False
        if self.marks and self.is_timed and not self._cuda.capturing:
            self.marks.place(work_before_it)

    @property
    def is_evaluating(self) -> bool:
        """Or otherwise passing our hooks, long after a short step's backward pass."""
        return self.since - self._stepped_at > _EVALUATING_AFTER

    # ---- Data, saves and collectives

    def batch_given(self, reading: Reading, size: int) -> None:
        if size and get_ident() == self._main_thread:
            self.drawn = self.drawn + size if reading is self.reading else size  # not those of a validation
            self.reading = reading

    def saving(self, is_under_way: bool) -> None:
        self.enter(SAVING if is_under_way else OUTSIDE)

    def collective_begins(self) -> None:
        is_main = get_ident() == self._main_thread
        if (
            self.marks
            and self.stretch in (OUTSIDE, BETWEEN_PASSES, AFTER_UPDATE)
            and not self.follows_collective
            and is_main
        ):
            self.mark("compute")
            self.follows_collective = True

    # ---- Backward passes

    @per_step
    def backward_begins(self, outputs: Any) -> None:
        if not self.enter(BACKWARD):
            return
        if self.drawn and self.reading:
            self.samples, self.drawn = self.samples + self.drawn, 0
            if self.reading is not self._trained_on:
                self._trained_on, self.workers = self.reading, self.reading.workers
                self._connection.page.values[counters.EPOCHS] += 1
        self.is_timed = self.follows_collective = False
        if self.passes >= self._next_timed:
            self._connection.safely(self._time_closely, outputs)

    def _time_closely(self, outputs: Any) -> None:
        root: Any = getattr(outputs[0], "grad_fn", None) if outputs else None
        is_on_gpu = root is not None and outputs[0].is_cuda
        if self.marks and self.passes > self._last_timed + 1:
            self.marks.follows_unmarked_steps = True
        self._last_timed, self._next_timed = self.passes, self._next_to_be_timed(is_on_gpu)
        self.is_timed = root is not None and not self._cuda.capturing
        compiled_autograd = sys.modules.get("torch._dynamo.compiled_autograd")
        if not self.is_timed or getattr(compiled_autograd, "compiled_autograd_enabled", False):
            return
        if is_on_gpu and self.marks is None and not sys.modules["torch"].cuda.is_current_stream_capturing():
            self.marks = DeviceMarks(outputs[0].device)
        self._prehook = root.register_prehook(partial(self._connection.safely, self._ask_for_the_end))

    def _next_to_be_timed(self, is_on_gpu: bool) -> int:
        following = self.passes + 1
        if following < (_ALL_TIMED_ON_GPU if is_on_gpu else _ALL_TIMED_ON_CPU):
            return following
        period = (self.since - self._began) / (self.passes - START_UP)
        share = period / (_PERIOD_ON_GPU if is_on_gpu else _PERIOD_ON_CPU)
        self.timed_share = min(max(share, _LEAST_SHARE), 1.0)
        run = _RUN_ON_GPU if is_on_gpu else 1
        while following // run * _GOLDEN % 1 >= self.timed_share:
            following += 1
        return following

    def _ask_for_the_end(self, _: Any) -> None:
        """The engine makes such calls in order, so ours comes before the one in which DDP or FSDP waits."""
        engine = sys.modules["torch"].autograd.Variable._execution_engine
        engine.queue_callback(partial(self._connection.safely, self._gradients_computed))

    def _gradients_computed(self) -> None:
        self.timed_passes, self.timed_compute = self.timed_passes + 1, self.timed_compute + monotonic() - self.since
        self.mark("compute")

    @per_step
    def backward_ends(self) -> None:
        if self.stretch != BACKWARD or not self.enter(OUTSIDE):
            return
        self.passes, self._stepped_at = self.passes + 1, self.since
        if self.is_timed or self.passes == START_UP:
            self._connection.safely(self._timed_pass_ends)
        self.settled = self.seconds.copy()

    def _timed_pass_ends(self) -> None:
        prehook, self._prehook = self._prehook, None
        if prehook:
            prehook.remove()
        self.mark("averaging" if prehook else "compute")
        if self.passes == START_UP:
            self.seconds, self._began = [0.0 for _ in STRETCHES], self.since
            self.timed_passes, self.timed_compute, self.samples = 0, 0.0, 0
            self.updates_before = int(self._connection.page.values[counters.UPDATES])
