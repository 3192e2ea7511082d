"""Samples the weights of DDP models, which should be equal on all ranks, and should change.

Ranks sample after the same updates without agreeing on it, and ever less often.
"""

import functools
import math
import sys
import weakref
from collections.abc import Hashable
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
_BUCKETS, _ELEMENTS = 8, 16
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
    is_called: bool = False  # since the last update
    last_was_averaged: bool = False
    bypassed: int = 0
    unsynced: int = 0
    unheld_sums: list[float] = field(default_factory=list)


class Replicas:
    def __init__(self, connection: Connection, cuda: Cuda, weights: Weights) -> None:
        self._connection, self._cuda, self._weights = connection, cuda, weights
        self.forget()

    def forget(self) -> None:
        self._models: list[_Model] = []
        self._wrapped = self._updates = 0
        self._is_sample_due = True
        self._optimizers_at: weakref.WeakKeyDictionary[Any, Frame | None] = weakref.WeakKeyDictionary()

    def wrapped(self, _: None, ddp: Any, *__: Any, **___: Any) -> None:
        self._models, self._wrapped = [model for model in self._models if model.ddp()], self._wrapped + 1
        parameters = [each for each in ddp.module.parameters() if each.requires_grad]
        if len(self._models) < _MOST_MODELS and self._connection.channel and parameters:
            told = Replica(str(self._wrapped - 1), members_of(ddp.process_group), [], [], None, None, 0, False)
            largest = tuple(max(parameters, key=lambda each: each.numel()).shape)
            self._models.append(_Model(weakref.ref(ddp), told, set(map(id, parameters)), largest))

    def optimizer_made(self, optimizer: Any, /, *_: Any, **__: Any) -> None:
        if isinstance(optimizer, Hashable):
            self._optimizers_at[optimizer] = stacks.own_line()

    def wrapper_called(self, ddp: Any) -> None:
        if sys.modules["torch"].is_grad_enabled():
            for model in self._models:
                if id(model.ddp()) == id(ddp):
                    model.is_called, model.last_was_averaged = True, ddp.require_backward_grad_sync

    def state_loaded(self, module: Any, *_: Any, **__: Any) -> None:
        first = next(sys.modules["torch"].nn.Module.parameters(module), None) if self._models else None
        for model in self._models:
            if id(first) in model.known:
                model.told.loaded_at, model.told.loads = stacks.own_line(), model.told.loads + 1

    def tensor_sent(self, tensor: Any) -> None:
        for model in self._models if self._updates and hasattr(tensor, "shape") else ():
            shape = tuple(tensor.shape)
            is_flat_copy = len(shape) == 1 and shape[0] >= math.prod(model.largest) and tensor.is_floating_point()
            if (shape == model.largest or is_flat_copy) and math.prod(shape) > 1 and not model.told.moves_weights:
                model.told.moves_weights = True
                self._connection.send(model.told)

    def updated(self, count: int) -> None:
        self._updates = count
        self._is_sample_due = is_sampled(count) or count == self._connection.settings.max_steps - 1
        for model in self._models:
            model.bypassed += not model.is_called
            model.unsynced += model.is_called and not model.last_was_averaged
            model.is_called = False
            if self._is_sample_due and count >= 4 and not self._cuda.capturing and (ddp := model.ddp()):
                self._check_learning(model, ddp)

    def backward_begins(self, *_: Any) -> None:
        """And not in the update, after which a sharded optimizer has yet to share its part."""
        if self._is_sample_due and not self._cuda.capturing:
            self._is_sample_due = False
            for model in self._models:
                if (ddp := model.ddp()) and _promises_equal_replicas(ddp):
                    self._sample(model, ddp)

    def _sample(self, model: _Model, ddp: Any) -> None:
        named = _trained(ddp)
        if not named:
            return
        torch, parameters, told = sys.modules["torch"], list(named.values()), model.told
        size = math.ceil(len(parameters) / _BUCKETS)
        buckets = [_elements_of(parameters[start : start + size]) for start in range(0, len(parameters), size)]
        # A few steps of its coarsest type: equal updates may round differently on different devices.
        precision = min(16 * max(torch.finfo(kind).eps for kind in {each.dtype for each in parameters}), 0.004)
        told.strays = [name for name, each in named.items() if id(each) not in model.known][:_MOST_NAMES]
        told.backward = stacks.own_line()
        rates = self._weights.learning_rates(set(map(id, parameters)))
        sample = WeightSample(self._updates, digest(list(named)), [], [], rates, model.bypassed, model.unsynced)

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
        named, optimizers = _trained(ddp), self._weights.optimizers()
        held = {id(each): each for optimizer in optimizers for each in parameters_of(optimizer)}
        unheld = {name: each for name, each in named.items() if id(each) not in held and each.grad is not None}
        in_models = (
            {id(each) for other in self._models if (ddp := other.ddp()) for each in ddp.module.parameters()}
            if unheld
            else set()
        )
        dead = [
            each for key, each in held.items() if unheld and key not in in_models and each.is_leaf and each.grad is None
        ]
        if dead and len(dead) in (len(held), len(unheld)):
            holder = next(each for each in optimizers if id(dead[0]) in map(id, parameters_of(each)))
            told = Learning(model.told.subject, list(unheld)[:_MOST_NAMES], self._optimizers_at.get(holder))
            self._cuda.read(_elements_of(list(unheld.values())).sum(), functools.partial(self._saw_unheld, model, told))

    def _saw_unheld(self, model: _Model, told: Learning, total: float) -> None:
        model.unheld_sums = [*model.unheld_sums[-2:], total]
        if len(model.unheld_sums) == 3 and len(set(model.unheld_sums)) == 1:
            self._connection.send(told)


def _promises_equal_replicas(ddp: Any) -> bool:
    """Under Join ranks make unequally many updates, and a hook of another kind may well be local SGD."""
    hooks = (getattr(hook, "__module__", "") for hook, _ in ddp._comm_hooks)
    return not ddp._join_config.enable and all(module.endswith(_HOOKS_THAT_AVERAGE) for module in hooks)


def _trained(ddp: Any) -> dict[str, Any]:
    """Those on its first device."""
    named = {
        name: each
        for name, each in ddp.module.named_parameters()
        if each.requires_grad and name not in ddp.parameters_to_ignore and readable(each) is not None
    }
    device = next((each.device for each in named.values()), None)
    return {name: each for name, each in named.items() if each.device == device and each.element_size() > 1}


def _elements_of(parameters: list[Any]) -> Any:
    return sys.modules["torch"].cat([some_elements(each, _ELEMENTS) for each in parameters]).float()
