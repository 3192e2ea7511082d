"""In a job that may be restarted, notes what training begins from and what it has at each save."""

import sys
from typing import Any

from ...probe import stacks
from ...probe.loaders import Batch, LoaderEpoch, plain_indices
from ...probe.patching import Hook
from ...probe.probe import Probe
from ...probe.tensors import measures
from ...probe.tensors.gate import float_tensor, readable_one
from ...probe.tensors.nested import tensors_in
from ...probe.torch_api import private
from ...probe.windows import ALWAYS, Window
from .records import KEPT_SAVES, Point, Points

_MOST_TENSORS = 64
_SAVES_FOR_EACH_UPDATE = 1 / 32  # limits later samples, so that a script which saves all the time pays little


class RestartWatch:
    """Records a Point at the start of training and at saves. A GPU's numbers may enter it on any thread."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._record = probe, Points("current", Point(0), [])
        self._saves = 0
        self._epoch: LoaderEpoch | None = None  # the first epoch that was drawn from for training
        probe.windows.add(Window([range(1)], on_backward=self._first_backward_begins))
        probe.windows.add(Window(ALWAYS, on_save=self._saving))
        self._follow(self._record.first)

    def loading(self, /, *_: Any, **__: Any) -> None:
        if not self._probe.losses.passes:
            self._record.first.frame = stacks.own_line() or self._record.first.frame

    def _first_backward_begins(self, _: Any) -> None:
        if not self._probe.losses.passes:
            self._measure(self._record.first)

    def _saving(self, path: str, _: bool) -> None:
        record, updates = self._record, self._probe.windows.updates
        if not (updates and self._probe.gate.is_open) or (record.saves and record.saves[-1].update == updates):
            return
        record.has_more_saves |= len(record.saves) == KEPT_SAVES
        if self._saves < 4 * KEPT_SAVES + _SAVES_FOR_EACH_UPDATE * updates:
            self._saves += 1
            point = Point(updates, path=path, frame=stacks.own_line())
            record.saves = [*record.saves[1 - KEPT_SAVES :], point]
            self._measure(point)
            self._follow(point)

    def _measure(self, point: Point) -> None:
        optimizers, gate = self._probe.optimizers.living(), self._probe.gate
        parameters = [param for param in self._probe.optimizers.parameters() if float_tensor(param) is not None]
        parameters = parameters[:: len(parameters) // _MOST_TENSORS + 1]
        point.layout = measures.digest([private.local_shard(param).shape for param in parameters])
        state = next(iter(getattr(optimizers[0], "state", {}).values()), None) if optimizers else {}
        steps = 0 if state is None else state.get("step")
        if (tensor := readable_one(steps)) is not None:
            gate.read([tensor], self._saw_steps, point)
        elif type(steps) is int:
            point.steps = steps
        gate.measure(measures.bucket_sums, parameters, self._saw_weights, point)

    def _saw_steps(self, point: Point, steps: list[float]) -> None:
        point.steps = round(steps[0])

    def _saw_weights(self, point: Point, numbers: list[float]) -> None:
        point.weights = numbers
        self._probe.connection.send(self._record)

    def _follow(self, point: Point) -> None:
        """Notes the first batch and the learning rates of the update after this point."""

        def batch_drawn(batch: Batch, content: Any) -> None:
            if not point.batch and sys.modules["torch"].is_grad_enabled():
                self._epoch = self._epoch or batch.epoch
                numbers: list[float] = [*plain_indices(batch.indices)]
                point.is_in_first_epoch = bool(numbers) and batch.epoch is self._epoch
                if not numbers:
                    tensors = [tensor for _, tensor in tensors_in(content) if tensor.is_cpu][:4]
                    self._probe.gate.measure(measures.contents, tensors, numbers.extend)
                point.batch = measures.digest(numbers) if numbers else 0

        def updated(_: Any) -> None:
            point.rates = self._probe.optimizers.learning_rates()[:4]
            self._probe.connection.send(self._record)

        updates = [range(point.update, point.update + 1)]
        self._probe.windows.add(Window(updates, on_batch=batch_drawn, on_update=updated))


def watch(probe: Probe) -> list[Hook]:
    if not probe.connection.settings.may_restart:
        return []
    loading = RestartWatch(probe).loading
    return [Hook("torch.nn.modules.module:Module.load_state_dict", "restarts", "The line that has loaded", loading)]
