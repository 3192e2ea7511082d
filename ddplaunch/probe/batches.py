"""Hashes what the first steps are trained on, which should differ between ranks."""

import functools
import sys
from typing import Any

from ..protocol import counters
from ..protocol.frames import Frame
from ..protocol.samples import FirstBatches
from . import stacks
from .connection import Connection
from .cuda import Cuda
from .fingerprints import content_of, digest, tensors_in

STEPS = 12


class Batches:
    def __init__(self, connection: Connection, cuda: Cuda) -> None:
        self._connection, self._cuda = connection, cuda
        self.forget()

    def forget(self) -> None:
        self._told = FirstBatches([], {}, {}, {}, None, False)
        self._sampled = -1  # the latest step
        self._in_forward = False

    @property
    def _step(self) -> int:
        return int(self._connection.page.values[counters.BACKWARDS])

    @property
    def wants_inputs(self) -> bool:
        is_new = self._sampled < self._step < STEPS and self._connection.channel is not None
        return is_new and sys.modules["torch"].is_grad_enabled() and not self._cuda.capturing

    def forward_begins(self, inputs: Any, members: list[int]) -> None:
        if self._sampled >= 0 and members != self._told.members:
            return
        self._sampled, self._told.members, self._in_forward = self._step, members, True
        self._told.frame = self._told.frame or stacks.own_line()
        if tensors := tensors_in(inputs):
            self._cuda.read_all(list(map(content_of, tensors)), functools.partial(self._saw_inputs, self._step))

    def forward_ends(self, *_: Any, **__: Any) -> None:
        self._in_forward = False

    def collective_begins(self) -> None:
        if self._in_forward and not self._told.is_split_inside:
            callers = [frame.file for frame in stacks.here()]
            self._told.is_split_inside = not any(file.endswith("nn/modules/batchnorm.py") for file in callers)

    def batch_drawn(self, batch: Any, loader: Frame | None) -> None:
        if self.wants_inputs and (tensors := [tensor for tensor in tensors_in(batch) if tensor.is_cpu]):
            self._told.batches[self._step] = digest([content_of(tensor).item() for tensor in tensors])
            self._told.frame = loader or self._told.frame

    def saw_loss(self, step: int, loss: float) -> None:
        if step < STEPS:
            self._told.losses[step] = digest(loss)

    def _saw_inputs(self, step: int, numbers: list[float]) -> None:
        self._told.inputs[step] = digest(numbers)
        if len(self._told.inputs) in (STEPS // 2, STEPS):
            self._connection.send(self._told)
