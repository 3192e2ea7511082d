"""Samples the weights of DDP models, which should be equal on all ranks, and should change.

Ranks sample after the same updates without agreeing on it, and ever less often.
"""

import functools
import itertools
import math
import sys
import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ..protocol.frames import Frame
from ..protocol.samples import Learning, Replica, WeightSample
from . import stacks
from .connection import Connection
from .cuda import Cuda
from .fingerprints import digest, readable, some_elements
from .weights import Weights, parameters_of

_MOST_MODELS, _MOST_NAMES, _MOST_SAMPLES = 4, 12, 12
_BUCKETS, _ELEMENTS, _MOST_TENSORS = 8, 16, 96
_LONGEST_GAP = 2048  # updates
_HOOKS_THAT_AVERAGE = ("ddp_comm_hooks.default_hooks", "ddp_comm_hooks.powerSGD_hook")


def is_sampled(update: int) -> bool:
    """0, 1, 2, 4, 8, 12, 16, 24, 32, 48 and so on."""
    gap = min(1 << max(update.bit_length() - 2, 0), _LONGEST_GAP)
    return update % gap == 0 and update not in (3, 6)


def members_of(group: Any) -> list[int]:
    distributed = sys.modules["torch.distributed"]
    ranks = sorted(distributed.get_process_group_ranks(group))
    return [] if len(ranks) == distributed.get_world_size() else ranks


@dataclass
class _Model:
    ddp: weakref.ref[Any]
    told: Replica
    known: set[int]  # the ids of the parameters that DDP averages
    largest: tuple[int, ...]  # their largest shape
    updates: int = 0  # its own, since one rank may train something else on the side
    next_sample: int = 1
    has_gradients: bool = False
    is_sample_due: bool = True
    is_called: bool = False  # since the last update
    last_was_averaged: bool = False
    is_usual: bool = False  # the latest step of an optimizer followed an averaged call
    bypassed: int = 0
    unsynced: int = 0
    unheld_sums: list[float] = field(default_factory=list)


class Replicas:
    def __init__(self, connection: Connection, cuda: Cuda, weights: Weights) -> None:
        self._connection, self._cuda, self._weights = connection, cuda, weights
        self.forget()

    def forget(self) -> None:
        self._models: list[_Model] = []
        self._wrapped = 0
        self._stepped: set[int] = set()  # the ids of optimizers
        self._optimizers_at: weakref.WeakKeyDictionary[Any, Frame | None] = weakref.WeakKeyDictionary()

    def wrapped(self, _: None, ddp: Any, *__: Any, **___: Any) -> None:
        self._models, self._wrapped = [model for model in self._models if model.ddp()], self._wrapped + 1
        parameters = [each for each in ddp.module.parameters() if each.requires_grad]
        if len(self._models) < _MOST_MODELS and self._connection.channel and parameters:
            told = Replica(str(self._wrapped - 1), members_of(ddp.process_group), [], [], None, None, 0, False)
            largest = tuple(max(parameters, key=lambda each: each.numel()).shape)
            self._models.append(_Model(weakref.ref(ddp), told, set(map(id, parameters)), largest))

    def optimizer_made(self, optimizer: Any, /, *_: Any, **__: Any) -> None:
        self._stepped.discard(id(optimizer))
        if isinstance(optimizer, Hashable):
            self._optimizers_at[optimizer] = stacks.own_line()

    def wrapper_called(self, ddp: Any) -> None:
        for model in self._models:
            if id(model.ddp()) == id(ddp):
                model.is_called, model.last_was_averaged = True, ddp.require_backward_grad_sync

    def state_loaded(self, module: Any, *_: Any, **__: Any) -> None:
        first = next(sys.modules["torch"].nn.Module.parameters(module), None) if self._models else None
        for model in self._models:
            if id(first) in model.known:
                model.told.loaded_at, model.told.loads = stacks.own_line(), model.told.loads + 1

    def tensor_sent(self, tensor: Any) -> None:
        for model in self._models if hasattr(tensor, "shape") else ():
            shape = tuple(tensor.shape)
            is_flat_copy = len(shape) == 1 and shape[0] >= math.prod(model.largest) and tensor.is_floating_point()
            is_like_weights = (shape == model.largest or is_flat_copy) and math.prod(shape) > 1
            if is_like_weights and model.updates and not model.told.moves_weights:
                model.told.moves_weights = True
                self._connection.send(model.told)

    def stepped(self, optimizer: Any) -> None:
        self._stepped.add(id(optimizer))
        for model in self._models:
            model.is_usual = model.has_gradients and model.is_called and model.last_was_averaged
            if model.has_gradients and (model.is_called or optimizer is None or _holds(optimizer, model.known)):
                model.bypassed += not model.is_called
                model.unsynced += model.is_called and not model.last_was_averaged
                model.updates, model.is_called, model.has_gradients = model.updates + 1, False, False
                if model.updates == model.next_sample:
                    model.next_sample = next(filter(self._is_sampled, itertools.count(model.updates + 1)))
                    if not self._cuda.capturing and (ddp := model.ddp()):
                        self._after_sampled_update(model, ddp)

    def updates_to_spare(self) -> int:
        """How many more like the latest need only be counted. The one before a sample is heard of, for its line."""
        models = [model for model in self._models if model.ddp()]
        if len(models) != 1 or not models[0].is_usual or models[0].is_sample_due:
            return 0
        return max(models[0].next_sample - models[0].updates - 2, 0)

    def catch_up(self, updates: int, *, is_called: bool, has_gradients: bool) -> None:
        for model in self._models:
            if model.is_usual:
                model.updates, model.is_called, model.has_gradients = model.updates + updates, is_called, has_gradients

    def _is_sampled(self, update: int) -> bool:
        return is_sampled(update) or update == self._connection.settings.max_steps - 1

    def _after_sampled_update(self, model: _Model, ddp: Any) -> None:
        """Now, since by the next backward pass the script may have put noise on its weights for a while."""
        names = [type(optimizer).__name__ for optimizer in self._weights.optimizers()]
        model.is_sample_due = "ZeroRedundancyOptimizer" in names  # which has yet to share each rank's part
        if not model.is_sample_due and _promises_equal_replicas(ddp):
            self._sample(model, ddp)
        if model.updates >= 4:
            self._check_learning(model, ddp)

    def backward_begins(self) -> None:
        for model in self._models:
            model.has_gradients = True
            if model.updates + 1 == model.next_sample:
                model.told.backward = stacks.own_line()
            if model.is_sample_due and not self._cuda.capturing:
                model.is_sample_due = False
                if (ddp := model.ddp()) and _promises_equal_replicas(ddp):
                    self._sample(model, ddp)

    def _sample(self, model: _Model, ddp: Any) -> None:
        named = _readable(ddp, _some_of(ddp, model.known))
        if not named:
            return
        torch, parameters, told = sys.modules["torch"], list(named.values()), model.told
        size = math.ceil(len(parameters) / _BUCKETS)
        buckets = [_elements_of(parameters[start : start + size]) for start in range(0, len(parameters), size)]
        # A few steps of its coarsest type: equal updates may round differently on different devices.
        precision = min(16 * max(torch.finfo(kind).eps for kind in {each.dtype for each in parameters}), 0.004)
        told.strays = [name for name, each in named.items() if id(each) not in model.known][:_MOST_NAMES]
        rates = self._weights.learning_rates(set(map(id, parameters)))
        sample = WeightSample(model.updates, digest(list(named)), [], [], rates, model.bypassed, model.unsynced)

        def arrived(numbers: list[float]) -> None:
            rounding = [float(f"{norm * max(precision, 1e-6):.2g}") for norm in numbers[1::2]]
            told.samples = [*told.samples, replace(sample, sums=numbers[::2], rounding=rounding)]
            del told.samples[2 : 2 - _MOST_SAMPLES]
            self._connection.send(told)

        self._cuda.read_all(
            [number for each in buckets for number in (each.sum(), (each * each).sum().sqrt())], arrived
        )

    def _check_learning(self, model: _Model, ddp: Any) -> None:
        """Training only a part of a model is legal, and so are master weights. An optimizer's dead copies are not."""
        optimizers = self._weights.optimizers()
        held = {id(each) for optimizer in optimizers for each in parameters_of(optimizer)}
        if model.known == held and not model.told.strays:
            return
        others = ((name, each) for name, each in ddp.module.named_parameters() if id(each) not in held)
        unheld = {name: each for name, each in _readable(ddp, others).items() if each.grad is not None}
        in_models = set().union(*(other.known for other in self._models))
        for holder in (each for each in optimizers if unheld and id(each) in self._stepped):
            own = parameters_of(holder)
            dead = [each for each in own if id(each) not in in_models and each.is_leaf and each.grad is None]
            if not dead or len(dead) not in (len(own), len(unheld)):
                continue
            told = Learning(model.told.subject, list(unheld)[:_MOST_NAMES], self._optimizers_at.get(holder))
            self._cuda.read(_elements_of(list(unheld.values())).sum(), functools.partial(self._saw_unheld, model, told))
            return

    def _saw_unheld(self, model: _Model, told: Learning, total: float) -> None:
        model.unheld_sums = [*model.unheld_sums[-2:], total]
        if len(model.unheld_sums) == 3 and len(set(model.unheld_sums)) == 1:
            self._connection.send(told)


def _holds(optimizer: Any, parameters: set[int]) -> bool:
    """By the ends of its groups, so that the cost does not grow with the model."""
    ends = (group["params"][end] for group in optimizer.param_groups[:4] if group["params"] for end in (0, -1))
    return any(id(each) in parameters for each in ends)


def _promises_equal_replicas(ddp: Any) -> bool:
    """Under Join ranks make unequally many updates, and a hook of another kind may well be local SGD."""
    hooks = (getattr(hook, "__module__", "") for hook, _ in ddp._comm_hooks)
    return not ddp._join_config.enable and all(module.endswith(_HOOKS_THAT_AVERAGE) for module in hooks)


def _some_of(ddp: Any, known: set[int]) -> list[tuple[str, Any]]:
    """Spread over a large model from its end, with all that DDP does not know."""
    named = [(name, each) for name, each in ddp.module.named_parameters() if each.requires_grad]
    gap, last = math.ceil(len(named) / _MOST_TENSORS), len(named) - 1
    return [pair for at, pair in enumerate(named) if not (last - at) % gap or id(pair[1]) not in known]


def _readable(ddp: Any, parameters: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Those that are trained, on the first one's device."""
    named = {
        name: each
        for name, each in parameters
        if each.requires_grad and name not in ddp.parameters_to_ignore and readable(each) is not None
    }
    device = next((each.device for each in named.values()), None)
    return {name: each for name, each in named.items() if each.device == device and each.element_size() > 1}


def _elements_of(parameters: list[Any]) -> Any:
    return sys.modules["torch"].cat([some_elements(each, _ELEMENTS) for each in parameters]).float()
