"""Finds what a training script keeps from step to step, and takes its fingerprints."""

import contextlib
import copy
import functools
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

_ELEMENTS, _SUMS = 256, 4  # the most elements sampled from a tensor, and the sums in a fingerprint
_FORECAST = 1024  # how many steps ahead a scheduler's rates are forecast
_MOST_ROOTS, _MOST_ATTRIBUTES = 32, 100


@functools.lru_cache(maxsize=16)
def _coefficients(length: int) -> Any:
    """Return the coefficients of a fingerprint's sums. They are cached, since every step has the same few lengths."""
    torch = sys.modules["torch"]
    positions = torch.arange(length, dtype=torch.float64, device="cpu")
    return torch.stack([(positions * (turn + 1)).cos() for turn in range(_SUMS)])


def fingerprint(values: Iterable[Any]) -> Fingerprint:
    torch = sys.modules["torch"]
    with torch.no_grad(), private.no_function_modes():
        flat = (tensor.flatten() for tensor in readable(values) if tensor is not None)
        some = [tensor[:: tensor.numel() // _ELEMENTS + 1].to("cpu", torch.float32) for tensor in flat]
        elements = torch.cat(some).nan_to_num(0.0, 0.0, 0.0) if some else torch.zeros(0, device="cpu")
        forms = (elements, elements.half().nan_to_num(0.0, 0.0, 0.0), elements.bfloat16())
        exact, *rounded = ((_coefficients(len(elements)) @ form.double()).tolist() for form in forms)
        return Fingerprint(exact, rounded, elements.double().norm().item())


def of_generator() -> int:
    return zlib.crc32(sys.modules["torch"].get_rng_state().numpy())


def _layout(tensors: Iterable[Any]) -> int:
    return digest([tuple(tensor.shape) for tensor in tensors])


def _part(kind: Any, name: str, tensors: list[Any], *, is_a_module: bool = True) -> list[Part]:
    return [Part(kind, name, _layout(tensors), fingerprint(tensors), is_a_module)] if tensors else []


def _kept_buffers(root: Any) -> Iterator[Any]:
    for module in sys.modules["torch"].nn.Module.modules(root):
        unsaved = private.unsaved_buffers(module)
        yield from (
            buffer for name, buffer in private.own_buffers(module).items() if buffer is not None and name not in unsaved
        )


def parts_of(modules: list[Any], trained: list[Any]) -> list[Part]:
    """Fingerprint the trained weights, the buffers of their models, and every other module or copy of the weights."""
    base, ids = sys.modules["torch"].nn.Module, set(map(id, trained))
    modules = [module for module in modules if "training" in vars(module)]
    inner = {id(child) for module in modules for child in base.children(module)}
    parts, seen = _part("weights", "", trained), set(ids)
    roots = [
        module for module in modules if id(module) not in inner and next(base.parameters(module), None) is not None
    ]
    for root in roots[:_MOST_ROOTS]:
        is_a_wrapper = "module" in dict(base.named_children(root))
        name, own = type(root.module if is_a_wrapper else root).__name__, list(base.parameters(root))
        others = [tensor for tensor in own if id(tensor) not in seen]
        buffers = [tensor for tensor in _kept_buffers(root) if id(tensor) not in seen]
        seen.update(map(id, (*others, *buffers)))
        if ids.isdisjoint(map(id, own)):
            parts += [replace(part, norms=[fingerprint(own).norm]) for part in _part("other", name, others + buffers)]
        else:
            parts[0].norms.append(fingerprint(own).norm)
            parts += _part("buffers", name, [tensor for tensor in buffers if tensor.is_floating_point()])
            parts += _part("other", f"the untrained part of {name}", others)
    for name, tensors in _copies_of_weights(trained, seen).items():
        parts += _part("other", name, tensors, is_a_module=False)
    return parts


def _copies_of_weights(trained: list[Any], seen: set[int]) -> dict[str, list[Any]]:
    """Find lists and dictionaries with the weights' shapes, in the script's variables or one attribute away."""
    tensor_class, found = sys.modules["torch"].Tensor, {}
    shapes = {tensor.shape for tensor in trained}
    frames = (frame for frame, _ in stacks.walk(sys._getframe()) if not frame.f_code.co_filename.startswith(OWN_FOLDER))
    for frame in frames:
        for name, value in stacks.variables_of(frame).items():
            attributes = [] if isinstance(value, type(sys)) else list(attributes_of(value).items())[:_MOST_ATTRIBUTES]
            for label, held in [(name, value), *((f"{name}.{key}", attribute) for key, attribute in attributes)]:
                if isinstance(held, list | dict) and len(trained) <= len(held) <= 4 * len(trained):
                    items = list(held.values()) if isinstance(held, dict) else held
                    is_a_copy = all(isinstance(tensor, tensor_class) and id(tensor) not in seen for tensor in items)
                    if is_a_copy and shapes <= {tensor.shape for tensor in items}:
                        found[f"`{label}`"] = items
                        seen.update(map(id, items))
    return found


def state_of(optimizer: Any) -> OptimizerState:
    parameters, tensors, steps = parameters_of(optimizer), defaultdict[str, list[Any]](list), []
    for parameter in (candidate for candidate in parameters if candidate in optimizer.state):
        for key, value in optimizer.state[parameter].items():
            if key == "step":
                steps.append(int(value))
            elif isinstance(value, sys.modules["torch"].Tensor):
                tensors[str(key)].append(value)
    state = {key: fingerprint(values) for key, values in tensors.items()}
    return OptimizerState(type(optimizer).__name__, _layout(parameters), max(steps, default=None), state)


def rates_of(optimizers: Iterable[Any]) -> list[float]:
    return [
        float(group["lr"])
        for optimizer in optimizers
        for group in optimizer.param_groups
        if group.get("lr") is not None
    ]


def forecast(scheduler: Any) -> dict[int, list[float]]:
    """Return a scheduler's coming rates by stepping a copy; none if it needs a metric, or cannot be copied."""
    optimizer = object.__new__(type(scheduler.optimizer))
    rates: dict[int, list[float]] = {}
    with contextlib.suppress(Exception):  # the script's scheduler may raise anything, as at the end of its schedule
        groups = [copy.deepcopy({**group, "params": []}) for group in scheduler.optimizer.param_groups]
        vars(optimizer).update(param_groups=groups, defaults=scheduler.optimizer.defaults)
        twin = copy.deepcopy(scheduler, {id(scheduler.optimizer): optimizer})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for step in range(1, _FORECAST + 1):
                twin.step()
                if all(map(math.isfinite, now := rates_of([optimizer]))):
                    rates[step] = now
    return rates
