"""Times some steps closely, to tell computing from averaging: by the end of the arithmetic, or by marks on a GPU."""

import sys
from functools import partial
from threading import get_ident
from time import monotonic
from typing import Any

from ..protocol.time_split import Use
from .connection import Connection
from .cuda import Cuda, plain_tensor
from .device_marks import DeviceMarks
from .timeline import AFTER_UPDATE, BETWEEN_PASSES, OUTSIDE, START_UP, Timeline

# After these first steps only some are timed, so that it costs the same share of a short step as of a long one.
_ALL_TIMED_ON_CPU, _ALL_TIMED_ON_GPU = 128, 1000
_PERIOD_ON_CPU, _PERIOD_ON_GPU = 1.0, 0.1
_LONG_STEP = 1.0  # two such in a row are a new stage of the job, not pauses
_LEAST_SHARE = 0.001  # a script's tests may freeze the clock
_RUN_ON_GPU = 16  # steps in a row, since the GPU is some steps behind
_GOLDEN = 0.6180339887  # spreads them evenly, and locks onto no rhythm of the script's


class CloseTiming:
    def __init__(self, connection: Connection, cuda: Cuda, timeline: Timeline) -> None:
        self._connection, self._cuda, self._timeline = connection, cuda, timeline
        self.forget()

    def forget(self) -> None:
        self.passes_to_spare = 0  # backward passes that it need not hear of
        self.passes, self.compute = 0, 0.0  # on the CPU: those timed, and their seconds before the wait for peers
        self.marks: DeviceMarks | None = None
        self.is_timed, self.share = False, 1.0
        self.is_marked = self.follows_collective = False
        self._prehook: Any = None
        self._last_timed = self._next_timed = START_UP - 1

    def mark(self, work_before_it: Use) -> None:
        if get_ident() == self._timeline.main_thread:
            self.follows_collective = False
            self._place(work_before_it)

    def _place(self, work_before_it: Use) -> None:
        if self.marks and self.is_timed and not self._cuda.capturing:
            self.marks.place(work_before_it)

    def collective_begins(self) -> None:
        if self.marks and not self.follows_collective and get_ident() == self._timeline.main_thread:
            self._timeline.catch_up()
            if self._timeline.stretch in (OUTSIDE, BETWEEN_PASSES, AFTER_UPDATE):
                self._place("compute")
                self.follows_collective = True

    def updated(self) -> None:
        self._timeline.catch_up()
        if self._timeline.stretch == AFTER_UPDATE:
            self.mark("compute")

    def notice_long_steps(self) -> None:
        """From any thread."""
        if self._has_long_steps:
            self.passes_to_spare = self._next_timed = 0

    @property
    def _has_long_steps(self) -> bool:
        return min(self._timeline.latest_steps) > _LONG_STEP

    # ---- Backward passes

    def backward_begins(self, outputs: Any) -> None:
        if get_ident() != self._timeline.main_thread:
            return
        self._timeline.catch_up()
        self.is_timed = False
        if self._timeline.passes >= self._next_timed:
            self._time_closely(outputs)
        else:
            self.passes_to_spare = self._next_timed - self._timeline.passes - 1
        self.is_marked = self.is_timed and self.marks is not None

    def _time_closely(self, outputs: Any) -> None:
        root: Any = getattr(outputs[0], "grad_fn", None) if outputs else None
        is_on_gpu = root is not None and plain_tensor(outputs[0]) is not None and outputs[0].is_cuda
        if self.marks and self._timeline.passes > self._last_timed + 1:
            self.marks.follows_unmarked_steps = True
        self._last_timed, self._next_timed = self._timeline.passes, self._next_to_be_timed(is_on_gpu)
        self.is_timed = root is not None and not self._cuda.capturing
        compiled_autograd = sys.modules.get("torch._dynamo.compiled_autograd")
        if not self.is_timed or getattr(compiled_autograd, "compiled_autograd_enabled", False):
            return
        if is_on_gpu and self.marks is None and not sys.modules["torch"].cuda.is_current_stream_capturing():
            self.marks = DeviceMarks(outputs[0].device)
        self._prehook = root.register_prehook(partial(self._connection.safely, self._ask_for_the_end))

    def _next_to_be_timed(self, is_on_gpu: bool) -> int:
        timeline = self._timeline
        following = timeline.passes + 1
        if following < (_ALL_TIMED_ON_GPU if is_on_gpu else _ALL_TIMED_ON_CPU):
            return following
        period = (timeline.since - timeline.began) / (timeline.passes - START_UP)
        share = 1.0 if self._has_long_steps else period / (_PERIOD_ON_GPU if is_on_gpu else _PERIOD_ON_CPU)
        self.share = min(max(share, _LEAST_SHARE), 1.0)
        run = _RUN_ON_GPU if is_on_gpu else 1
        while following // run * _GOLDEN % 1 >= self.share:
            following += 1
        return following

    def _ask_for_the_end(self, _: Any) -> None:
        """The engine makes such calls in order, so ours comes before the one in which DDP or FSDP waits."""
        engine = sys.modules["torch"].autograd.Variable._execution_engine
        engine.queue_callback(partial(self._connection.safely, self._gradients_computed))

    def _gradients_computed(self) -> None:
        if self._timeline.passes >= START_UP:
            self.passes, self.compute = self.passes + 1, self.compute + monotonic() - self._timeline.since
        self._place("compute")

    def backward_ends(self) -> None:
        if get_ident() == self._timeline.main_thread:
            self._timeline.catch_up()
            prehook, self._prehook = self._prehook, None
            if prehook:
                prehook.remove()
            self._place("averaging" if prehook else "compute")
