"""Samples what the optimizers train in a job that has a process group and no wrapper, where nothing may average it."""

import sys
from typing import Any

from ...probe.optimizers import groups_of
from ...probe.probe import Probe
from ...probe.samplers import Samplers
from ...probe.tensors import measures
from ...probe.tensors.gate import float_tensor
from ...probe.torch_api import private
from ...probe.windows import ALWAYS, Window
from .records import Unwrapped, WeightSample
from .sampling import MOST_TENSORS, add_sample, measure_weights, sampled_updates

_MOST_METRICS = 4  # elements. A larger tensor that is exchanged in every step is taken for a part of the model's work
_FOLLOWED = 1024  # updates in which a job that looks wrong is watched for weights that change between its steps


class UnwrappedWatch:
    """Samples weights from the first backward pass until a model is wrapped.

    The script's thread enters it, and so does the probe's, with a GPU's numbers.
    """

    def __init__(self, probe: Probe) -> None:
        self._probe, self._record = probe, Unwrapped([])
        self._optimizers = 0  # optimizers made before the first backward pass
        self._largest = 0  # the elements of the largest parameter
        self._unseen = 0  # collectives that had gone past our hook by the first backward pass
        self._after_step: list[float] = []  # sums of one parameter
        self._between_steps = Window([range(_FOLLOWED)], on_step=self._stepped, on_backward=self._backward_begins)
        self._seed: int | None = None  # the sampler's seed at the last sample
        self._windows = [Window(ALWAYS, on_model=self._stop), Window(ALWAYS, on_backward=self._begin)]
        for window in self._windows:
            probe.windows.add(window)

    def _stop(self, *_: Any) -> None:
        for window in (*self._windows, self._between_steps):
            self._probe.windows.remove(window)
        if self._record.samples:
            self._record.samples = []
            self._probe.connection.send(self._record)

    def _begin(self, _: Any) -> None:
        probe = self._probe
        probe.windows.remove(self._windows.pop())
        parameters = probe.optimizers.parameters() if probe.groups.world > 1 else []
        if not parameters or not all(map(_is_whole_parameter, parameters)):
            self._stop()
            return
        self._optimizers, self._largest = probe.optimizers.made, max(parameter.numel() for parameter in parameters)
        self._record.settings = measures.digest(list(map(_settings_of, probe.optimizers.living())))
        self._record.optimizer = probe.optimizers.line_of(probe.optimizers.living()[0])
        probe.log.take_most_elements()  # what came before training averages nothing
        self._unseen = probe.groups.begun() - probe.log.calls
        tensors = (tensor() for batch in list(probe.loaders.recent)[-1:] for _, tensor, _ in batch.parts)
        probe.gate.measure(measures.contents, tensors, self._saw_batch)
        self._windows += [
            Window((range(update - 1, update) for update in sampled_updates()), on_update=self._updated),
            Window((range(update - 2, update - 1) for update in sampled_updates()), on_update=self._note_exchanges),
            Window(ALWAYS, on_save=self._saving, on_wrap_up=self._wrap_up),
        ]
        for window in self._windows:
            probe.windows.add(window)
        self._sample()

    def _saw_batch(self, numbers: list[float]) -> None:
        self._record.first_batch = measures.digest(numbers)

    def _saving(self, path: str, _: bool) -> None:
        self._record.first_save = self._record.first_save or measures.digest(path)

    def state_asked_for(self) -> None:
        self._record.has_taken_state |= bool(self._largest)

    def _note_sampler(self) -> None:
        recent, record = self._probe.loaders.recent, self._record
        if not recent or (iterator := recent[-1].epoch.iterator()) is None:
            return
        samplers = Samplers(iterator)
        if samplers.sharder is not None and samplers.sharder.num_replicas == self._probe.groups.world:
            record.shard = samplers.sharder.rank
            record.is_reshuffled |= self._seed not in (None, samplers.seed)
            self._seed = samplers.seed

    def _note_exchanges(self, _: Any = None) -> int:
        """Returns the size of the largest tensor since the last call, which before a sample was one update ago."""
        elements = self._probe.log.take_most_elements()
        has_unseen = self._probe.groups.begun() - self._probe.log.calls > self._unseen  # e.g. functional collectives
        self._record.may_move_weights |= has_unseen or elements >= self._largest > 1
        return elements

    def _updated(self, _: Any) -> None:
        record, is_exchanging = self._record, self._note_exchanges() > _MOST_METRICS
        record.steps_sampled += 1
        record.steps_with_exchange += is_exchanging
        self._note_sampler()
        if record.shard is None or record.may_move_weights or is_exchanging:
            self._probe.windows.remove(self._between_steps)
            self._after_step = []
        else:
            self._probe.windows.add(self._between_steps)
        self._sample()

    # ---- Weights may be averaged past the process group, as through a store or files. Their values show that.

    def _stepped(self, _: Any) -> None:
        self._measure_first_parameter(is_after_step=True)

    def _backward_begins(self, _: Any) -> None:
        self._measure_first_parameter(is_after_step=False)

    def _measure_first_parameter(self, *, is_after_step: bool) -> None:
        groups = [group for optimizer in self._probe.optimizers.living()[:1] for group in groups_of(optimizer)[:1]]
        first = [parameter for group in groups for parameter in group["params"][:1]]
        self._probe.gate.measure(measures.bucket_sums, first, self._saw_first_parameter, is_after_step)

    def _saw_first_parameter(self, is_after_step: bool, sums: list[float]) -> None:
        if is_after_step:
            self._after_step = sums
        elif self._after_step and sums != self._after_step:
            self._record.may_move_weights = True
            self._probe.windows.remove(self._between_steps)

    # ---- Samples

    def _wrap_up(self) -> None:
        self._note_exchanges()
        self._sample(is_late=True)

    def _sample(self, *, is_late: bool = False) -> None:
        probe = self._probe
        if probe.optimizers.made != self._optimizers:  # a sweep, or a fit for each sample
            self._stop()
            return
        parameters = probe.optimizers.parameters()
        chosen = parameters if is_late else parameters[:: len(parameters) // MOST_TENSORS + 1]
        layout = measures.digest([tuple(parameter.shape) for parameter in chosen])
        sample = WeightSample(probe.windows.updates, layout, [], [], [], 0, 0, is_late=is_late)
        sample.is_whole = len(chosen) == len(parameters)
        if chosen and probe.gate.is_open:
            measure_weights(probe.gate, chosen, sample, self._arrived)

    def _arrived(self, sample: WeightSample) -> None:
        self._record.samples = add_sample(self._record.samples, sample)
        self._probe.connection.send(self._record)


def _is_whole_parameter(parameter: Any) -> bool:
    """False for an input that is optimized, a master weight or a shard."""
    is_plain = type(parameter) is sys.modules["torch"].nn.Parameter and not private.is_flattened_by_fsdp(parameter)
    return is_plain and float_tensor(parameter) is parameter


def _settings_of(optimizer: Any) -> object:
    numbers = [[value for value in group.values() if type(value) in (int, float)] for group in groups_of(optimizer)]
    return type(optimizer).__name__, numbers
