"""Finds what a training script keeps from step to step, and takes its fingerprints."""

import copy
import math
import sys
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ...origins import OWN_FOLDER
from ...probe import stacks
from ...probe.optimizers import parameters_of
from ...probe.postmortem.names import attributes_of
from ...probe.tensors.gate import readable
from ...probe.tensors.measures import digest
from ...probe.torch_api import private
from .states import Fingerprint, OptimizerState, Part

_ELEMENTS, _SUMS = 256, 4  # of each tensor
_FORECAST = 1024  # steps of a scheduler
_MOST_ROOTS, _MOST_ATTRIBUTES = 32, 100


def fingerprint(values: Iterable[Any]) -> Fingerprint:
    torch = sys.modules["torch"]
    with torch.no_grad(), private.no_function_modes():
        flat = (each.detach().flatten() for each in readable(values) if each is not None)
        some = [each[:: len(each) // _ELEMENTS + 1].float() for each in flat]
        elements = torch.cat([each.cpu() for each in some]) if some else torch.zeros(0, device="cpu")
        elements = elements.nan_to_num(0.0, 0.0, 0.0)
        positions = torch.arange(len(elements), dtype=torch.float64, device="cpu")
        weights = torch.stack([(positions * (turn + 1)).cos() for turn in range(_SUMS)])
        forms = (elements, elements.half().nan_to_num(0.0, 0.0, 0.0), elements.bfloat16())
        exact, *rounded = ((weights @ form.double()).tolist() for form in forms)
        return Fingerprint(exact, rounded, elements.double().norm().item())


def of_generator() -> int:
    return zlib.crc32(sys.modules["torch"].get_rng_state().numpy())


def _layout(tensors: Iterable[Any]) -> int:
    return digest([tuple(each.shape) for each in tensors])


def _part(kind: Any, name: str, tensors: list[Any], *, is_a_module: bool = True) -> list[Part]:
    return [Part(kind, name, _layout(tensors), fingerprint(tensors), is_a_module)] if tensors else []


def _kept_buffers(root: Any) -> Iterator[Any]:
    for module in sys.modules["torch"].nn.Module.modules(root):
        unsaved = private.unsaved_buffers(module)
        yield from (
            each for name, each in private.own_buffers(module).items() if each is not None and name not in unsaved
        )


def parts_of(modules: list[Any], trained: list[Any]) -> list[Part]:
    """The trained weights, the buffers of their models, and every other module or copy of the weights."""
    base, ids = sys.modules["torch"].nn.Module, set(map(id, trained))
    modules = [each for each in modules if "training" in vars(each)]
    inner = {id(child) for each in modules for child in base.children(each)}
    parts, seen = _part("weights", "", trained), set(ids)
    roots = [each for each in modules if id(each) not in inner and next(base.parameters(each), None) is not None]
    for root in roots[:_MOST_ROOTS]:
        is_a_wrapper = "module" in dict(base.named_children(root))
        name, own = type(root.module if is_a_wrapper else root).__name__, list(base.parameters(root))
        others = [each for each in own if id(each) not in seen]
        buffers = [each for each in _kept_buffers(root) if id(each) not in seen]
        seen.update(map(id, (*others, *buffers)))
        if ids.isdisjoint(map(id, own)):
            parts += [replace(part, norms=[fingerprint(own).norm]) for part in _part("other", name, others + buffers)]
        else:
            parts[0].norms.append(fingerprint(own).norm)
            parts += _part("buffers", name, [each for each in buffers if each.is_floating_point()])
            parts += _part("other", f"the untrained part of {name}", others)
    for name, tensors in _copies_of_weights(trained, seen).items():
        parts += _part("other", name, tensors, is_a_module=False)
    return parts


def _copies_of_weights(trained: list[Any], seen: set[int]) -> dict[str, list[Any]]:
    """Lists and dictionaries with the weights' shapes, in the script's variables or one attribute away."""
    tensor_class, found = sys.modules["torch"].Tensor, {}
    shapes = {each.shape for each in trained}
    frames = (frame for frame, _ in stacks.walk(sys._getframe()) if not frame.f_code.co_filename.startswith(OWN_FOLDER))
    for frame in frames:
        for name, value in stacks.variables_of(frame).items():
            attributes = [] if isinstance(value, type(sys)) else list(attributes_of(value).items())[:_MOST_ATTRIBUTES]
            for label, held in [(name, value), *((f"{name}.{key}", each) for key, each in attributes)]:
                if isinstance(held, list | dict) and len(trained) <= len(held) <= 4 * len(trained):
                    items = list(held.values()) if isinstance(held, dict) else held
                    is_a_copy = all(isinstance(each, tensor_class) and id(each) not in seen for each in items)
                    if is_a_copy and shapes <= {each.shape for each in items}:
                        found[f"`{label}`"] = items
                        seen.update(map(id, items))
    return found


def state_of(optimizer: Any) -> OptimizerState:
    parameters, tensors, steps = parameters_of(optimizer), defaultdict[str, list[Any]](list), []
    for parameter in (each for each in parameters if each in optimizer.state):
        for key, value in optimizer.state[parameter].items():
            if key == "step":
                steps.append(int(value))
            elif isinstance(value, sys.modules["torch"].Tensor):
                tensors[str(key)].append(value)
    state = {key: fingerprint(each) for key, each in tensors.items()}
    return OptimizerState(type(optimizer).__name__, _layout(parameters), max(steps, default=None), state)


def rates_of(optimizers: Iterable[Any]) -> list[float]:
    return [float(group["lr"]) for each in optimizers for group in each.param_groups if group.get("lr") is not None]


def forecast(scheduler: Any) -> dict[int, list[float]]:
    """Steps a copy, on an optimizer without parameters. Nothing for one that needs a metric, or cannot be copied."""
    optimizer = object.__new__(type(scheduler.optimizer))
    rates: dict[int, list[float]] = {}
    try:
        groups = [copy.deepcopy({**group, "params": []}) for group in scheduler.optimizer.param_groups]
        vars(optimizer).update(param_groups=groups, defaults=scheduler.optimizer.defaults)
        twin = copy.deepcopy(scheduler, {id(scheduler.optimizer): optimizer})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for step in range(1, _FORECAST + 1):
                twin.step()
                if all(map(math.isfinite, now := rates_of([optimizer]))):
                    rates[step] = now
    except Exception:  # the script's own code, as at the end of its schedule
        return rates
    return rates
