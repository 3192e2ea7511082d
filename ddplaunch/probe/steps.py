"""Counts forward and backward passes, and the order in which they follow each other.

There is no optimizer hook and no module hook: torch.compile would trace both.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import time_ns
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

_MOST_TRANSITIONS = 64


class Steps:
    def __init__(
        self,
        connection: Connection,
        nan: NanWatch,
        ddp: DdpWatch,
        log: CallLog,
        caught: CaughtWatch,
        listeners: Sequence[Callable[[], None]],
    ) -> None:
        """`listeners` hear of each backward pass that trains, before it is counted."""
        self._listeners = listeners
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

    def backward(self, outputs: Any, *arguments: Any, accumulate_grad: bool = False, **__: Any) -> bool:
        """Whether it is one that trains, and has been counted."""
        values = self._connection.page.values
        self._forwards_in_a_row = 0
        if not accumulate_grad:
            values[counters.OWN_WORK] += 1
            if not values[counters.BACKWARDS] and self._trains_by_grad(outputs, *arguments[2:3]):
                self._nan.before_grad(outputs)
            return False
        if not values[counters.BACKWARDS]:
            self._caught.training_begins()
        for listener in self._listeners:
            self._connection.safely(listener)
        self._move_to(self._next_backward)
        try:
            self.read_outputs(outputs)
        finally:
            self._log.backward_times.append(time_ns())
            values[counters.BACKWARDS] += 1
        return True

    def read_outputs(self, outputs: Any) -> None:
        site = stacks.call_site() if outputs and getattr(outputs[0], "is_cuda", False) else []
        self._sites.update(site)
        self._nan.before_backward(outputs, site)

    # ---- The routine

    def post_calm_loss(self, loss: Any) -> bool:
        """The short way of `read_outputs`, for a loss on a GPU. False if it must take the long one."""
        site = stacks.call_site()
        self._sites.update(site)
        return self._nan.post_calm_loss(loss, site)

    @property
    def _turns(self) -> tuple[Pass, Pass]:
        return Pass("forward", self._next_backward.model), self._next_backward

    @property
    def takes_turns(self) -> bool:
        """The latest model's passes have followed each other both ways, and its forward pass is next."""
        forward, backward = self._turns
        return self._last == backward and {(forward, backward), (backward, forward)} <= self.transitions.keys()

    def transitions_after(self, forwards: int, backwards: int) -> dict[tuple[Pass, Pass], Transition]:
        """After so many more turns."""
        (forward, backward), transitions = self._turns, dict(self.transitions)
        for key, count, passes_before in (
            ((backward, forward), forwards, self._counts[backward] + forwards - 1),
            ((forward, backward), backwards, self._counts[forward] + backwards),
        ):
            if count:
                known = transitions[key]
                transitions[key] = replace(known, count=known.count + count, last_step=passes_before - 1)
        return transitions

    def catch_up(self, forwards: int, backwards: int) -> None:
        forward, backward = self._turns
        self.transitions = self.transitions_after(forwards, backwards)
        self._counts.update({forward: forwards, backward: backwards})
        self._forwards_in_a_row = forwards - backwards
        self._last = forward if forwards > backwards else backward

    # ---- The rest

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
