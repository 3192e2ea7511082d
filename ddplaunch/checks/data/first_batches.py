"""Hashes what the first steps are trained on, which should differ between ranks."""

import random
import sys
from typing import Any

from ...origins import OWN_FOLDER
from ...probe import stacks
from ...probe.loaders import Batch, plain_indices
from ...probe.models import Model
from ...probe.probe import Probe
from ...probe.tensors import measures
from ...probe.tensors.gate import Gate, readable
from ...probe.tensors.nested import tensors_in
from ...probe.windows import Window
from ...protocol import counters
from .records import FEWEST_STEPS, STEPS, FirstBatches

_LONGEST_DELAY = 64  # updates by which a GPU's last loss may be late
_MOST_BATCHES, _MOST_TENSORS, _MOST_MODELS = 64, 4, 4
_NOT_THE_SCRIPTS = ("nn/modules/batchnorm.py", "distributed/fsdp/", "distributed/_composable/fsdp/")


def first_tensors(content: Any) -> list[Any]:
    tensors = [tensor for _, tensor in tensors_in(content)]
    return [tensor for tensor, local in zip(tensors, readable(tensors), strict=True) if tensor is local][:_MOST_TENSORS]


def hash_on_cpu(gate: Gate, batch: Batch, content: Any) -> list[int]:
    """Hash each of the first tensors of a loader's batch, except one that only holds its row numbers."""
    indices, numbers = plain_indices(batch.indices), list[float]()
    tensors = []
    for tensor in (part for part in first_tensors(content) if part.is_cpu):
        values: list[float] = []
        if not tensor.is_floating_point() and tensor.numel() == len(indices):
            gate.read([tensor], values.extend)
        if not values or values != indices:
            tensors.append(tensor)
    gate.measure(measures.contents, tensors, numbers.extend)
    return list(map(measures.digest, numbers))


class FirstBatchesWatch:
    """Hashes the inputs, batches and losses of the first steps. A GPU's numbers may enter it on any thread."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._record = FirstBatches([], {}, {}, {}, None, False, False)
        self._sampled: dict[Model, int] = {}  # the latest step in which each model was sampled
        self._batches_hashed = 0
        self._window = Window(
            [range(STEPS + _LONGEST_DELAY)],
            on_batch=self._batch_drawn,
            on_forward=self._forward_begins,
            on_collective=self._collective_begins,
            on_loss=self._saw_loss,
        )
        self._generators = 0
        probe.windows.add(self._window)
        probe.windows.add(Window([range(1, 2)], on_update=self._note_generators))

    def _note_generators(self, _: Any) -> None:
        self._generators = _state_of_generators(self._probe.gate)

    @property
    def _step(self) -> int:
        return int(self._probe.connection.page.values[counters.BACKWARDS])

    @property
    def _is_training_early(self) -> bool:
        return self._step < STEPS and sys.modules["torch"].is_grad_enabled()

    def _forward_begins(self, model: Model, inputs: Any) -> None:
        record = self._record
        if not (self._is_training_early and any(inputs)) or model.members is None:
            return
        if self._generators:
            record.is_random, self._generators = self._generators != _state_of_generators(self._probe.gate), 0
        if not self._sampled:
            record.members = model.members
            record.has_dropout = any(map(_drops_out, sys.modules["torch"].nn.Module.modules(model.module())))
        has_room = model in self._sampled or len(self._sampled) < _MOST_MODELS
        if has_room and model.members == record.members and self._sampled.get(model) != self._step:
            self._sampled[model] = self._step
            number = list(self._sampled).index(model)
            if number not in record.calls and (frame := stacks.own_line()):
                record.calls[number], record.frame = frame, record.frame or frame
            tensors = [tensor for tensor in first_tensors(inputs) if tensor.dim()]  # a count may be summed over ranks
            if tensors:
                self._probe.gate.measure(measures.contents, tensors, self._saw_inputs, number, self._step)
            else:  # the inputs are in an object of the script's own, so the loader's batches must tell
                self._saw_inputs(number, self._step, [])

    def _collective_begins(self) -> None:
        if self._step in self._sampled.values() and self._step < STEPS // 2 and not self._record.is_split_inside:
            files = [frame.f_code.co_filename for frame, _ in stacks.walk(sys._getframe())]
            files = [file for file in files if not file.startswith(OWN_FOLDER)]
            is_torchs = any(part in file for file in files[-8:] for part in _NOT_THE_SCRIPTS)
            is_in_a_module = any(file.endswith("nn/modules/module.py") for file in files)
            self._record.is_split_inside = is_in_a_module and not is_torchs

    def _batch_drawn(self, batch: Batch, content: Any) -> None:
        if self._is_training_early and self._batches_hashed < _MOST_BATCHES:  # a job may never take a step
            self._batches_hashed += 1
            if hashes := hash_on_cpu(self._probe.gate, batch, content):
                self._record.batches[self._step] = hashes
                self._record.frame = batch.epoch.frame or self._record.frame

    def _saw_loss(self, step: int, loss: float, _: object, is_the_loss: bool) -> None:
        if step >= STEPS:
            self._probe.windows.remove(self._window)
        elif is_the_loss:
            self._record.losses[step] = measures.digest(loss)

    def _saw_inputs(self, model: int, step: int, numbers: list[float]) -> None:
        self._record.inputs.setdefault(model, {})[step] = list(map(measures.digest, numbers))
        if step >= FEWEST_STEPS:
            self._probe.connection.send(self._record)


def _state_of_generators(gate: Gate) -> int:
    numpy = sys.modules.get("numpy.random")
    own = repr(numpy.get_state(legacy=False)) if numpy else ""
    torchs: list[float] = []
    gate.read([sys.modules["torch"].get_rng_state()], torchs.extend)
    return hash((own, random.getstate(), tuple(torchs)))


def _drops_out(module: Any) -> bool:
    rates = (vars(module).get(name) for name in ("p", "drop_prob"))
    return "Drop" in type(module).__name__ and module.training and any(type(rate) is float and rate for rate in rates)
