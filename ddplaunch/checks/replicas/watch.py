"""Samples the weights of DDP models, which should be equal on all ranks, and should change.

Ranks sample after the same updates without agreeing on it, and ever less often; and also after an epoch, at a save
and at the end.
"""

import math
import sys
from collections.abc import Iterable
from typing import Any

from ...probe import stacks
from ...probe.loaders import LoaderEpoch
from ...probe.models import Model
from ...probe.optimizers import parameters_of
from ...probe.patching import Hook, for_the_root_module
from ...probe.probe import Probe
from ...probe.tensors import measures
from ...probe.tensors.gate import float_tensor
from ...probe.torch_api import private
from ...probe.windows import ALWAYS, Window
from .records import Learning, Replica, WeightSample
from .sampling import LONGEST_GAP, MOST_TENSORS, add_sample, measure_weights, sampled_updates
from .unwrapped import UnwrappedWatch

_MOST_NAMES = 12
_LONGEST_INNER_LOOP = 256  # updates
_SHARE_FOR_EXTRAS = 32  # the gap between whole samples is at least the updates so far over this
_HOOKS_THAT_AVERAGE = ("ddp_comm_hooks.default_hooks", "ddp_comm_hooks.powerSGD_hook")


class ReplicaWatch:
    """Samples one DDP model, even after its wrapper is dropped. A GPU's numbers may enter it on any thread."""

    def __init__(self, probe: Probe, model: Model, number: int) -> None:
        self._probe, self.model = probe, model
        self.record = Replica(str(number), model.members or [], [], [], None, None, 0, False, wrapped=number + 1)
        ddp: Any = model.wrapper()
        self._ignored = set(ddp.parameters_to_ignore)
        self._largest = max((tuple(param.shape) for param in ddp.parameters() if param.requires_grad), key=math.prod)
        self._began_after = probe.windows.updates
        self._unheld_sums: list[list[float]] = []
        self._turn = 0
        self._extra_at = {False: 0, True: 0}  # the update of the last sample after an epoch, and of that at a save
        self._awaits_averaging = Window([])
        model.windows.add(Window((range(update - 1, update) for update in sampled_updates()), on_update=self._updated))
        self._sample_at_next_backward()

    def _sample_at_next_backward(self) -> None:
        def sample(_: Any) -> None:
            self._probe.windows.remove(window)
            self._sample()

        self._probe.windows.add(window := Window(ALWAYS, on_backward=sample))

    @property
    def _is_zero(self) -> bool:
        """Whether a ZeroRedundancyOptimizer is in use. It shares each rank's part only after the step that we see."""
        return "ZeroRedundancyOptimizer" in (type(optimizer).__name__ for optimizer in self._probe.optimizers.living())

    def _updated(self, _: Any) -> None:
        """Samples now, since by the next backward pass the script may have put noise on its weights for a while."""
        windows = self.model.windows
        if self._is_zero:
            self._sample_at_next_backward()
        else:
            self._sample()
        if windows.updates >= 4 and (module := self.model.module()) is not None:
            self._check_learning(module)
        windows.remove(self._awaits_averaging)
        if not self.model.was_averaged:  # this may be an inner loop that is undone, as in MAML
            following = [range(windows.updates, windows.updates + _LONGEST_INNER_LOOP)]
            self._awaits_averaging = Window(following, on_update=self._updated_in_inner_loop)
            windows.add(self._awaits_averaging)

    def _updated_in_inner_loop(self, optimizer: Any) -> None:
        if self.model.was_averaged:
            self._updated(optimizer)

    def sample_whole(self, *, is_late: bool) -> None:
        """Sample every tensor after an epoch or at a save, unless those come so often that the cost would show."""
        updates = self.model.windows.updates
        least_gap = max(min(updates // _SHARE_FOR_EXTRAS, LONGEST_GAP), len(self.model.parameters) // 32, 2)
        if updates - self._extra_at[is_late] >= least_gap:
            self._extra_at[is_late] = updates
            self._sample(is_whole=True, is_late=is_late)

    def wrap_up(self, *, is_gone: bool = False) -> None:
        self._note_state()
        self.record.until = None if is_gone else self._probe.windows.updates
        self._probe.connection.send(self.record)
        is_in_its_step = self._is_zero and self._probe.windows.updates == self._probe.connection.settings.max_steps
        if not is_in_its_step:
            self._sample(is_whole=True, is_late=True)

    def _note_state(self) -> None:
        record = self.record
        record.updates = self.model.windows.updates
        record.backward = next(reversed(self._probe.step.backward_frames), None)
        record.moves_weights |= self._has_sent_weights()
        if (ddp := self.model.wrapper()) is not None:
            record.why_not = record.why_not or _why_replicas_may_differ(ddp)

    def _sample(self, *, is_whole: bool = False, is_late: bool = False) -> None:
        model, record, module = self.model, self.record, self.model.module()
        self._note_state()
        if module is None or not self._probe.gate.is_open:
            return
        trained = [(name, param) for name, param in module.named_parameters() if param.requires_grad]
        gap = 1 if is_whole else math.ceil(len(trained) / MOST_TENSORS)  # a large model's tensors take turns
        self._turn += not is_whole
        chosen = [
            pair
            for at, pair in enumerate(trained)
            if not (at + self._turn) % gap or id(pair[1]) not in model.parameters
        ]
        if not (named := self._readable(chosen)):
            return
        record.skipped = max(record.skipped, len(chosen) - len(named))
        record.strays = [name for name, param in named.items() if id(param) not in model.parameters][:_MOST_NAMES]
        rates = self._probe.optimizers.learning_rates(set(map(id, named.values())))
        layout = measures.digest(list(named))
        sample = WeightSample(record.updates, layout, [], [], rates[:4], model.bypassed, model.unsynced, record.loads)
        sample.is_averaged, sample.is_whole, sample.is_late = model.was_averaged, gap == 1, is_late
        if any((old.update, old.layout, old.is_late) == (sample.update, layout, False) for old in record.samples):
            return
        if rates != [0.0]:
            record.zero_rate_since = None
        elif record.zero_rate_since is None:
            record.zero_rate_since = sample.update
        if gap == 1:
            self._probe.gate.measure(measures.bucket_sums, self._trained_outside(), sample.outside.extend)
        measure_weights(self._probe.gate, named.values(), sample, self._arrived)

    def _arrived(self, sample: WeightSample) -> None:
        self.record.samples = add_sample(self.record.samples, sample)
        self._probe.connection.send(self.record)

    def _readable(self, parameters: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        """Keep the parameters that are trained, whole, and on the first one's device."""
        named = {
            name: param
            for name, param in parameters
            if param.requires_grad and name not in self._ignored and float_tensor(param) is param
        }
        device = next((param.device for param in named.values()), None)
        return {name: param for name, param in named.items() if param.device == device}

    def _trained_outside(self) -> list[Any]:
        """The parameters that are stepped with this model's, and that no wrapper holds."""
        optimizers, torch = self._probe.optimizers, sys.modules["torch"]
        wrapped = {id(param) for module in self._probe.models.modules() for param in torch.nn.Module.parameters(module)}
        for optimizer in optimizers.living():
            self.record.optimizer = self.record.optimizer or optimizers.line_of(optimizer)
            own = parameters_of(optimizer) if id(optimizer) in optimizers.stepped else []
            if outside := [param for param in own if id(param) not in wrapped and type(param) is torch.nn.Parameter]:
                self.record.optimizer = optimizers.line_of(optimizer)
                return [param for param in outside[:MOST_TENSORS] if float_tensor(param) is param]
        return []

    def _has_sent_weights(self) -> bool:
        """Whether the script has itself given a collective a tensor like the weights since it began to train."""
        size = math.prod(self._largest)
        sent = [shape for shape, updates in list(self._probe.log.sent_shapes.items()) if updates > self._began_after]
        return size > 1 and any(shape == self._largest or (len(shape) == 1 and shape[0] >= size) for shape in sent)

    def _check_learning(self, module: Any) -> None:
        """Training only a part of a model is legal, and so are master weights. An optimizer's dead copies are not."""
        optimizers = self._probe.optimizers
        held = set(map(id, optimizers.parameters()))
        if self.model.parameters == held and not self.record.strays:
            return
        others = ((name, param) for name, param in module.named_parameters() if id(param) not in held)
        unheld = {name: param for name, param in self._readable(others).items() if param.grad is not None}
        if not unheld:
            return
        in_models = set[int]().union(*(other.parameters for other in self._probe.models.counted))
        for holder in (stepper for stepper in optimizers.living() if id(stepper) in optimizers.stepped):
            own = parameters_of(holder)
            dead = [param for param in own if id(param) not in in_models and param.is_leaf and param.grad is None]
            if dead and len(dead) in (len(own), len(unheld)):
                are_copies = sorted(param.shape for param in dead) == sorted(param.shape for param in unheld.values())
                is_certain = held.isdisjoint(self.model.parameters) or (are_copies and len(dead) == len(own))
                names = list(unheld)[:_MOST_NAMES]
                record = Learning(self.record.subject, names, optimizers.line_of(holder), is_certain)
                self._probe.gate.measure(measures.bucket_sums, unheld.values(), self._saw_unheld, record)
                return

    def _saw_unheld(self, record: Learning, sums: list[float]) -> None:
        self._unheld_sums = [*self._unheld_sums[-2:], sums]
        if self._unheld_sums.count(sums) == 3:
            self._probe.connection.send(record)


def _why_replicas_may_differ(ddp: Any) -> str:
    """Under Join ranks make unequally many updates, and a hook of another kind may well be local SGD."""
    modules = (getattr(hook, "__module__", "") for hook in private.communication_hooks(ddp))
    if not all(module.endswith(_HOOKS_THAT_AVERAGE) for module in modules):
        return "a communication hook"
    return "Join" if private.is_under_join(ddp) else ""


class ReplicaWatches:
    """Keeps a ReplicaWatch for each counted DDP model, and tells them of epochs, saves, loads and the end."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._wrapped = probe, 0
        self._watches: list[ReplicaWatch] = []
        probe.windows.add(
            Window(
                ALWAYS,
                on_model=self._model_wrapped,
                on_epoch_end=self._epoch_ends,
                on_save=self._saving,
                on_wrap_up=self._wrap_up,
            )
        )

    def _model_wrapped(self, model: Model) -> None:
        if not (model.is_ddp and model.parameters):
            return
        counted = self._probe.models.counted
        for replica in self._watches:
            replica.record.wrapped = self._wrapped + 1
            if replica.model not in counted:
                replica.wrap_up(is_gone=True)
        self._watches = [replica for replica in self._watches if replica.model in counted]
        if model in counted:
            self._watches.append(ReplicaWatch(self._probe, model, self._wrapped))
        self._wrapped += 1

    def _epoch_ends(self, epoch: LoaderEpoch) -> None:
        if self._probe.losses.passes > epoch.first_step:
            for replica in self._watches:
                replica.sample_whole(is_late=False)

    def _saving(self, *_: Any) -> None:
        for replica in self._watches:
            replica.sample_whole(is_late=True)

    def _wrap_up(self) -> None:
        for replica in self._watches:
            replica.wrap_up()

    def state_loaded(self, module: Any, /, *_: Any, **__: Any) -> None:
        first = next(sys.modules["torch"].nn.Module.parameters(module), None) if self._watches else None
        for replica in self._watches:
            if id(first) in replica.model.parameters:
                replica.record.loaded_at = stacks.own_line()
                replica.record.loads += 1


def watch(probe: Probe) -> list[Hook]:
    asked = UnwrappedWatch(probe).state_asked_for
    loaded = ReplicaWatches(probe).state_loaded
    module = "torch.nn.modules.module:Module"
    return [
        Hook(f"{module}.state_dict", "replicas", "Whether a save may hold weights", asked, wrap=for_the_root_module),
        Hook(f"{module}.load_state_dict", "replicas", "Weights loaded on one rank only", loaded),
    ]
