"""Counts forward and backward passes, and the order in which they follow each other.

There is no optimizer hook and no module hook: torch.compile would trace both.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from ..protocol import counters
from ..protocol.frames import Frame
from ..protocol.observations import Pass, Transition
from ..protocol.probe import TransitionsSeen
from . import stacks
from .caught import CaughtWatch
from .connection import Connection
from .cuda import plain_tensor
from .ddp import DdpWatch
from .history import CallLog
from .nan_watch import NanWatch
from .timeline import Timeline

_MOST_TRANSITIONS = 64


class Steps:
    def __init__(
        self,
        connection: Connection,
        nan: NanWatch,
        ddp: DdpWatch,
        log: CallLog,
        caught: CaughtWatch,
        timeline: Timeline,
        listeners: Sequence[Callable[[], None]],
    ) -> None:
        """`listeners` hear of each backward pass that trains, before it is counted."""
        self._listeners, self._timeline = listeners, timeline
        self._connection, self._nan, self._ddp, self._log, self._caught = connection, nan, ddp, log, caught
        self.forget()

    def forget(self) -> None:
        self.transitions: dict[tuple[Pass, Pass], Transition] = {}
        self._passes: dict[int, tuple[Pass, Pass]] = {}  # by the id of a living reducer, or of FSDP's root
        self._models = 0
        self._counts: Counter[Pass] = Counter()
        self._last, self._next_backward = Pass("start"), Pass("backward")
        self._forwards_in_a_row = 0
        self._sites: set[stacks.Site] = set()

    def only_site(self) -> list[Frame]:
        """Where the script calls backward on a GPU, unless it does so in several places."""
        return stacks.frames_at(list(self._sites)) if len(self._sites) == 1 else []

    def forward(self, reducer: Any) -> None:
        """DDP calls the hooked method in exactly those forward passes whose gradients it will average."""
        self._ddp.forward(reducer)
        if self._timeline.marks:
            self._timeline.collective_begins()  # the broadcast of buffers
        self._count_forward(reducer)

    def sharded_forward(self, root: Any, *_: Any) -> None:
        torch = sys.modules["torch"]
        if torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1:  # and not a recomputation
            self._count_forward(root)

    def _count_forward(self, model: Any) -> None:
        key = id(model)
        if key not in self._passes:
            self._passes[key] = Pass("forward", self._models), Pass("backward", self._models)
            self._models += 1
            weakref.finalize(model, self._passes.pop, key, None).atexit = False
        name, self._next_backward = self._passes[key]
        self._connection.page.values[counters.FORWARDS] += 1
        self._move_to(name)
        self._forwards_in_a_row += 1
        if self._forwards_in_a_row == max(self._connection.settings.nan_patience, 20):
            self._nan.passed_without_backward(self._forwards_in_a_row)

    def backward(self, outputs: Any, *arguments: Any, accumulate_grad: bool = False, **__: Any) -> None:
        if not self._connection.channel or sys.modules["torch"]._C._current_graph_task_id() != -1:  # dormant, or nested
            return
        values = self._connection.page.values
        self._forwards_in_a_row = 0
        if not accumulate_grad:
            values[counters.OWN_WORK] += 1
            if not values[counters.BACKWARDS] and self._trains_by_grad(outputs, *arguments[2:3]):
                self._nan.before_backward(outputs, self._nan.passes, [], may_be_the_loss=False)
            return
        step = int(values[counters.BACKWARDS])
        if not step:
            self._caught.training_begins()
        for listener in self._listeners:
            self._connection.safely(listener)
        self._log.backward_begins()
        self._move_to(self._next_backward)
        site = stacks.call_site() if outputs and getattr(outputs[0], "is_cuda", False) else []
        if site:
            self._sites.update(site)
        try:
            self._nan.before_backward(outputs, step, site)
        finally:
            values[counters.BACKWARDS] = step + 1
        self._connection.safely(self._timeline.backward_begins, outputs)

    def backward_returned(self, *_: Any, accumulate_grad: bool = False, **__: Any) -> None:
        if accumulate_grad and sys.modules["torch"]._C._current_graph_task_id() == -1:
            self._connection.safely(self._timeline.backward_ends)
            self._ddp.backward_returned(int(self._connection.page.values[counters.BACKWARDS]) - 1)

    def usual_backward(self) -> list[Frame]:
        backwards = (each for each in self.transitions.values() if each.after.direction == "backward")
        return max(backwards, key=lambda each: each.count, default=Transition(self._last, self._last, 0, 0, 0)).frames

    def _trains_by_grad(self, outputs: Any, create_graph: bool = False) -> bool:
        """A call of `autograd.grad` that is neither part of a loss, such as a gradient penalty, nor of `torch.func`."""
        is_transformed = sys.modules["torch"]._C._are_functorch_transforms_active()
        return not create_graph and not is_transformed and _is_one_number(outputs)

    def _move_to(self, name: Pass) -> None:
        before, self._last = self._last, name
        self._connection.page.values[counters.LAST_WAS_FORWARD] = name.direction == "forward"
        step = self._counts[before] - 1
        self._counts[name] += 1
        if transition := self.transitions.get((before, name)):
            transition.count += 1
            transition.last_step = step
        elif len(self.transitions) < _MOST_TRANSITIONS:
            frames = [frame for frame in stacks.here() if frame.user]
            self.transitions[before, name] = Transition(before, name, 1, step, step, frames)
            # Now, because gloo may abort this rank.
            self._connection.send(TransitionsSeen(list(self.transitions.values())))


def _is_one_number(outputs: Any) -> bool:
    tensor = plain_tensor(outputs[0]) if len(outputs) == 1 else None  # never a stand-in that the compiler is tracing
    return tensor is not None and tensor.numel() == 1
