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
_MOST_BATCHES = 64
_NOT_THE_SCRIPTS = ("nn/modules/batchnorm.py", "distributed/fsdp/", "distributed/_composable/fsdp/")


class Batches:
    def __init__(self, connection: Connection, cuda: Cuda) -> None:
        self._connection, self._cuda = connection, cuda
        self.forget()

    def forget(self) -> None:
        self._told = FirstBatches([], {}, {}, {}, None, False, False)
        self._sampled = -1  # the latest step
        self._batches_hashed = 0
        self.is_done = False

    @property
    def _step(self) -> int:
        return int(self._connection.page.values[counters.BACKWARDS])

    @property
    def wants_inputs(self) -> bool:
        self.is_done = self._step >= STEPS
        is_new = self._sampled < self._step < STEPS and self._connection.channel is not None
        return is_new and sys.modules["torch"].is_grad_enabled() and not self._cuda.capturing

    def forward_begins(self, model: Any, inputs: Any, members: list[int]) -> None:
        if self._sampled >= 0 and members != self._told.members:
            return
        if self._sampled < 0:
            self._told.has_dropout = any(map(_drops_out, sys.modules["torch"].nn.Module.modules(model)))
        self._sampled, self._told.members = self._step, members
        self._told.frame = self._told.frame or stacks.own_line()
        if tensors := tensors_in(inputs):
            self._cuda.read_all(list(map(content_of, tensors)), functools.partial(self._saw_inputs, self._step))

    def collective_begins(self) -> None:
        if self._step == self._sampled < STEPS // 2 and not self._told.is_split_inside:
            files = [frame.f_code.co_filename for frame, _ in stacks.walk(sys._getframe())]
            is_torchs = any(part in file for file in files[-12:] for part in _NOT_THE_SCRIPTS)
            self._told.is_split_inside = not is_torchs and any(file.endswith("nn/modules/module.py") for file in files)

    def batch_drawn(self, batch: Any, loader: Frame | None) -> None:
        if not self.wants_inputs or self._batches_hashed >= _MOST_BATCHES:  # a job may never take a step
            return
        self._batches_hashed += 1
        if tensors := [tensor for tensor in tensors_in(batch) if tensor.is_cpu]:
            self._told.batches[self._step] = digest([content_of(tensor).item() for tensor in tensors])
            self._told.frame = loader or self._told.frame

    def saw_loss(self, step: int, loss: float) -> None:
        if step < STEPS:
            self._told.losses[step] = digest(loss)

    def _saw_inputs(self, step: int, numbers: list[float]) -> None:
        self._told.inputs[step] = digest(numbers)
        if len(self._told.inputs) in (STEPS // 2, STEPS):
            self._connection.send(self._told)


def _drops_out(module: Any) -> bool:
    rates = (vars(module).get(name) for name in ("p", "drop_prob"))
    return "Drop" in type(module).__name__ and module.training and any(type(rate) is float and rate for rate in rates)
