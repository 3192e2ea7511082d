"""Samples the main thread's stack from the probe's thread, and in short windows times the steps closely.

On the CPU a timed backward pass tells when its gradients are computed. A GPU gets marks at the ends of its passes:
the first mark that has not arrived says what it is doing.
"""

import functools
import itertools
import os
import sys
from collections import deque
from collections.abc import Iterator
from functools import partial
from time import process_time
from typing import Any

from ...origins import is_user_file
from ...probe import stacks
from ...probe.connection import Connection
from ...probe.patching import Hook
from ...probe.probe import Probe
from ...probe.stacks import Site
from ...probe.tensors.gate import readable
from ...probe.tensors.mailbox import ROWS
from ...probe.torch_api import private, signs
from ...probe.torch_api.signs import Position
from ...probe.windows import Window
from ...protocol import counters, ring
from ...protocol.time_split import Use
from ...reaper import linux
from .records import SIGNS, START_UP

_FIRST_WINDOW, _WINDOW, _PERIOD = 32, 16, 251  # updates; a prime, which locks onto no rhythm of the script's
_GAP_ON_GPU, _FIRST_GAP, _LATER_GAP, _LONGEST_GAP = 0.04, 0.1, 0.25, 1.0  # seconds between samples
_FIRST_SECONDS, _LONGEST_GAP_FROM = 20.0, 60.0
_SUSPENDED = 2.0
_MOST_SITES = 2000


def timed_updates() -> Iterator[range]:
    yield range(START_UP, START_UP + _FIRST_WINDOW)
    for start in itertools.count(_PERIOD, _PERIOD):
        yield range(start, start + _WINDOW)


class CloseTiming:
    """Times the passes of some steps. The script's and autograd's threads place marks; the probe's reads them."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self.device: Any = None  # the GPU that the losses are on
        self.follows_collective = False
        self._prehook: Any = None
        self._marks: deque[tuple[int, Use | None]] = deque(maxlen=ROWS)  # (number, the work before it if known)
        self._placed = self._arrived = 0
        self._last_marked = -_PERIOD  # the update in which the latest mark was placed
        self.window = Window(
            timed_updates(),
            on_forward=self._collective_begins,  # the broadcast of buffers
            on_collective=self._collective_begins,
            on_module_call=self._module_called,
            on_backward=self._backward_begins,
            on_backward_end=self._backward_ends,
            on_update=lambda _: self._mark("compute"),
        )
        probe.windows.add(self.window)

    def _mark(self, work_before_it: Use) -> None:
        self.follows_collective = False
        if self.device is not None:
            is_first = self._probe.windows.updates > self._last_marked + 1
            self._last_marked, self._placed = self._probe.windows.updates, self._placed + 1
            self._marks.append((self._placed, None if is_first else work_before_it))
            self._probe.gate.mark(self.device, functools.partial(self._mark_arrived, self._placed))

    def _mark_arrived(self, number: int, _: list[float]) -> None:
        self._arrived = number

    def work_under_way(self) -> list[Use | None]:
        """What the GPU has yet to do before each of its marks."""
        self._probe.gate.deliver()
        return [work for number, work in list(self._marks) if number > self._arrived]

    def _collective_begins(self, *_: Any) -> None:
        if self._probe.gate.is_open and not self.follows_collective and private.graph_task_id() == -1:
            self._mark("compute")
            self.follows_collective = True

    def _module_called(self, /, *_: Any, **__: Any) -> None:
        if self.follows_collective and self._probe.gate.is_open:
            self._mark("averaging")

    def _backward_begins(self, outputs: Any) -> None:
        output = readable(outputs[:1])[0] if outputs else None
        if output is not None and outputs[0].grad_fn is not None and not private.compiles_backward():
            self.device = output.device if output.is_cuda else self.device
            self._prehook = outputs[0].grad_fn.register_prehook(partial(self._probe.shield.safely, self._ask_for_end))

    def _ask_for_end(self, _: Any) -> None:
        """The engine runs queued callbacks in order, so ours comes before the one in which DDP or FSDP waits."""
        private.autograd_engine.queue_callback(partial(self._probe.shield.safely, self._gradients_computed))

    def _gradients_computed(self) -> None:
        self._probe.connection.ring.append(ring.GRADIENTS_COMPUTED)
        self._mark("compute")

    def _backward_ends(self) -> None:
        prehook, self._prehook = self._prehook, None
        if prehook:
            prehook.remove()
        self._mark("averaging" if prehook else "compute")


class StackSampler:
    """Puts samples of the main thread's stack into the ring. Only the probe's thread enters it."""

    def __init__(self, connection: Connection, timing: CloseTiming) -> None:
        self._connection, self._timing = connection, timing
        self._sites: dict[Site, int] = {}
        self._began = self._sampled_at = self._cpu_then = self.due = 0.0
        self._count = 0
        self._was_marked = False

    def sample_if_due(self, main_thread: int, now: float) -> None:
        values, timing = self._connection.page.values, self._timing
        if values[counters.BACKWARDS] < START_UP or now < self.due:
            return
        seconds, cpu = now - (self._sampled_at or now), process_time()
        held_the_gil = now - self.due > 0.9 * sys.getswitchinterval()  # plain Python holds it, and torch does not
        was_suspended = seconds > _SUSPENDED and cpu - self._cpu_then < seconds / 20
        self._sampled_at, self._cpu_then, self._began = now, cpu, self._began or now
        work = timing.work_under_way()
        is_marked = work[0] is not None if work else timing.window.is_open and timing.device is not None
        was_marked, self._was_marked = self._was_marked, is_marked
        self._plan_next(now, is_near_marks=is_marked or bool(work))
        stack = stacks.of_threads(main_thread, others=False)[main_thread]
        own = next((position for position in reversed(stack) if is_user_file(position.file)), None)
        if was_suspended or signs.is_compiling(stack) or signs.is_debugging(stack):
            self._connection.ring.append(ring.STACK_SAMPLE, SIGNS.index("left_out"), value=seconds)
        elif is_marked or timing.device is None:
            sign = (work[0] if work else None) or signs.use_of_time(stack) or self._sign_of(own, held_the_gil)
            is_announced = sign == "other" and values[counters.PHASE_LIMIT]
            site = 0 if is_announced or own is None else self._number_of(own)
            seconds = _GAP_ON_GPU if is_marked and not was_marked else seconds
            self._connection.ring.append(ring.STACK_SAMPLE, SIGNS.index(sign), is_marked, site, seconds)

    def _plan_next(self, now: float, *, is_near_marks: bool) -> None:
        age = now - self._began
        gap = min(max(_LONGEST_GAP * age / _LONGEST_GAP_FROM, _LATER_GAP), _LONGEST_GAP)
        gap = _GAP_ON_GPU if is_near_marks else _FIRST_GAP if age < _FIRST_SECONDS else gap
        self._count += 1
        self.due = now + gap * (0.6 + self._count**2 % 97 / 120)  # uneven, or it could lock onto the step's rhythm

    def _sign_of(self, own: Position | None, held_the_gil: bool) -> str:
        """Guess how the time is used, for a stack with nothing of torch's in it."""
        if self._timing.device is not None and own and signs.reads_a_tensor(own.source):
            return "averaging" if self._timing.follows_collective else "compute"  # what was queued since the last mark
        return "native" if not held_the_gil and linux.is_main_thread_running(os.getpid()) else "other"

    def _number_of(self, position: Position) -> int:
        site = position.file, position.line, position.code.co_name
        if site not in self._sites and len(self._sites) < _MOST_SITES:
            self._sites[site] = self._connection.number_site(stacks.frames_at([site]))
        return self._sites.get(site, 0)


def watch(probe: Probe) -> list[Hook]:
    probe.thread.samplers.append(StackSampler(probe.connection, CloseTiming(probe)))
    return []
