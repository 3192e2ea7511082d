"""Times the main thread exactly, by the stretches between our hooks. time_samples.py divides each stretch further."""

import sys
import threading
from functools import partial
from time import monotonic
from typing import Any

from ..protocol import counters
from ..protocol.time_split import Use
from .connection import Connection
from .cuda import Cuda
from .device_marks import DeviceMarks

STRETCHES = OUTSIDE, DATA, FORWARD, LOSS, BACKWARD, AFTER_UPDATE, SAVING = range(7)  # LOSS lies between the passes
START_UP = 2  # backward passes, in which torch and DDP set themselves up

# After these first steps only some are timed closely, so that it costs the same share of a short step as of a long one.
_ALL_TIMED_ON_CPU, _ALL_TIMED_ON_GPU = 128, 1000
_PERIOD_ON_CPU, _PERIOD_ON_GPU = 0.5, 0.1
_RUN_ON_GPU = 16  # steps in a row, since the GPU is some steps behind
_GOLDEN = 0.6180339887  # spreads them evenly, and locks onto no rhythm of the script's


class Timeline:
    def __init__(self, connection: Connection, cuda: Cuda) -> None:
        self._connection, self._cuda = connection, cuda
        self.forget()

    def forget(self) -> None:
        self._main_thread = threading.main_thread().ident
        self.seconds = [0.0 for _ in STRETCHES]
        self.settled = self.seconds.copy()  # as they were when the latest backward pass ended
        self.stretch, self.since = OUTSIDE, monotonic()
        self.passes = self.updates_before = self.samples = 0
        self.timed_passes, self.timed_compute = 0, 0.0  # on the CPU: of backward passes, before the wait for peers
        self.marks: DeviceMarks | None = None
        self.is_timed, self.timed_share = False, 1.0
        self.follows_collective = self.has_wrapper = False
        self.workers: int | None = None  # of the loader that is trained on
        self._began = 0.0
        self._prehook: Any = None
        self._reader = self._trained_reader = (0, 0)  # an iterator's id, and how many batches it has given
        self._drawn, self._drawn_by = 0, None

    def enter(self, stretch: int) -> bool:
        if threading.get_ident() != self._main_thread:
            return False
        now = monotonic()
        self.seconds[self.stretch] += now - self.since
        self.stretch, self.since = stretch, now
        return True

    def _mark(self, work_before_it: Use) -> None:
        self.follows_collective = False
        if self.marks and self.is_timed and not self._cuda.capturing:
            self.marks.place(work_before_it)

    # ---- Data, saves and collectives

    def batch_given(self, iterator: Any, size: int) -> None:
        if self.enter(OUTSIDE) and size:
            self._drawn = self._drawn * (self._reader[0] == id(iterator)) + size  # not those of a validation
            self._reader, self._drawn_by = (id(iterator), iterator._num_yielded), iterator._num_workers

    def saving(self, is_under_way: bool) -> None:
        self.enter(SAVING if is_under_way else OUTSIDE)

    def collective_begins(self) -> None:
        is_main = threading.get_ident() == self._main_thread
        if self.marks and self.stretch in (OUTSIDE, LOSS, AFTER_UPDATE) and not self.follows_collective and is_main:
            self._mark("compute")
            self.follows_collective = True

    # ---- Passes

    def forward_begins(self) -> None:
        """DDP has just broadcast its buffers."""
        self.has_wrapper = True
        if self.enter(FORWARD) and self.follows_collective:
            self._mark("averaging")

    def forward_ends(self, *_: Any, **__: Any) -> None:
        if self.enter(LOSS) and self.marks:
            self._mark("compute")

    def backward_begins(self, outputs: Any) -> None:
        if not self.enter(BACKWARD):
            return
        if self._drawn:
            self._count_batch()
        root: Any = getattr(outputs[0], "grad_fn", None) if outputs else None
        is_on_gpu = root is not None and outputs[0].is_cuda
        self.is_timed = self._is_to_be_timed(is_on_gpu) and root is not None and not self._cuda.capturing
        if not self.is_timed or getattr(
            sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False
        ):
            return
        if is_on_gpu and self.marks is None and not sys.modules["torch"].cuda.is_current_stream_capturing():
            self.marks = DeviceMarks(outputs[0].device)
        self._prehook = root.register_prehook(partial(self._connection.safely, self._ask_for_the_end))

    def _count_batch(self) -> None:
        earlier, self._trained_reader = self._trained_reader, self._reader
        if self._reader[0] != earlier[0] or self._reader[1] <= earlier[1]:
            self._connection.page.values[counters.EPOCHS] += 1
        self.samples, self._drawn, self.workers = self.samples + self._drawn, 0, self._drawn_by

    def _is_to_be_timed(self, is_on_gpu: bool) -> bool:
        if self.passes < (_ALL_TIMED_ON_GPU if is_on_gpu else _ALL_TIMED_ON_CPU):
            return self.passes >= START_UP - 1
        period = (self.since - self._began) / (self.passes - START_UP)
        self.timed_share = min(period / (_PERIOD_ON_GPU if is_on_gpu else _PERIOD_ON_CPU), 1.0)
        return (self.passes // _RUN_ON_GPU if is_on_gpu else self.passes) * _GOLDEN % 1 < self.timed_share

    def _ask_for_the_end(self, _: Any) -> None:
        """The engine makes such calls in order, so ours comes before the one in which DDP or FSDP waits."""
        engine = sys.modules["torch"].autograd.Variable._execution_engine
        engine.queue_callback(partial(self._connection.safely, self._gradients_computed))

    def _gradients_computed(self) -> None:
        self.timed_passes, self.timed_compute = self.timed_passes + 1, self.timed_compute + monotonic() - self.since
        self._mark("compute")

    def backward_ends(self) -> None:
        if self.stretch != BACKWARD or not self.enter(OUTSIDE):
            return
        if self._prehook:
            self._prehook.remove()
        if self.marks:
            self._mark("averaging" if self._prehook else "compute")
        self._prehook, self.passes = None, self.passes + 1
        if self.passes == START_UP:
            self.seconds, self._began = [0.0 for _ in STRETCHES], self.since
            self.timed_passes, self.timed_compute, self.samples = 0, 0.0, 0
            self.updates_before = int(self._connection.page.values[counters.UPDATES])
        self.settled = self.seconds.copy()

    def updated(self) -> None:
        if self.stretch == BACKWARD:  # an optimizer for each parameter, in its hook
            return
        if self.enter(AFTER_UPDATE) and self.marks:
            self._mark("compute")
