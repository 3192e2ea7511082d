"""What the variables of a failing stack can tell."""

import math
import traceback
from collections.abc import Iterator
from types import CodeType
from typing import Any

from ...origins import is_user_file
from ...protocol.observations import NonFinite
from .. import stacks
from ..models import names_without_gradient
from ..tensors.gate import Gate, readable_one
from .names import attributes_of

_LARGEST_INSPECTED = 1 << 16
_MOST_ATTRIBUTES = 200
_GPU_READ_LIMIT = 0.2


def non_finite_values(stack: stacks.LiveStack, gate: Gate, *, wait: bool) -> list[NonFinite]:
    found: dict[str, NonFinite] = {}

    def keep(name: str, numbers: list[float]) -> None:
        if not math.isfinite(numbers[0]):
            found.setdefault(name, NonFinite(name, float(numbers[0])))

    own_frames = [frame for frame, _ in stack if is_user_file(frame.f_code.co_filename)]
    literals = {text for code in {frame.f_code for frame in own_frames} for text in _literals_in(code)}
    for frame in own_frames[:-3:-1]:
        for name, value in _named_values(stacks.variables_of(frame), literals):
            tensor = readable_one(value)
            if issubclass(type(value), float) or type(value).__name__ in ("float32", "float16"):
                keep(name, [value])
            elif tensor is None or not tensor.is_floating_point():
                continue
            elif tensor.numel() == 1 and (tensor.is_cpu or wait):
                gate.read([tensor], keep, name)
            elif tensor.is_cpu and tensor.numel() <= _LARGEST_INSPECTED and tensor.detach().float().isnan().any():
                found.setdefault(name, NonFinite(name, math.nan, is_element=True))
    if wait:
        gate.drain(_GPU_READ_LIMIT)
    names = sorted(found, key=lambda name: not math.isnan(found[name].value))
    return [found[name] for name in names if name not in ("nan", "inf", "NaN")][:8]


def _literals_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType):
        yield from _literals_in(constant.co_consts)
    elif isinstance(constant, tuple):
        for inner in constant:
            yield from _literals_in(inner)


def _named_values(variables: dict[str, Any], literals: set[str]) -> list[tuple[str, Any]]:
    """A dictionary's key is named only if it stands in the source. Any other is the script's data."""
    pairs = list(variables.items())
    for name, value in variables.items():
        if type(value) is dict and len(value) <= 50 and not name.startswith("__"):
            items = ((key, item) for key, item in value.items() if type(key) is str)
            pairs += [(f"{name}[{repr(key) if key in literals else '...'}]", item) for key, item in items]
        elif name == "self":
            pairs += [(f"self.{key}", item) for key, item in list(attributes_of(value).items())[:_MOST_ATTRIBUTES]]
    return pairs


def unused_parameters(text: str, error: BaseException) -> list[str]:
    """The parameters that got no gradient, if the error is DDP's complaint about them."""
    for frame, _ in reversed([entry for link in chain_of(error) for entry in traceback.walk_tb(link.__traceback__)]):
        if "did not receive grad" in text and frame.f_code.co_filename.endswith("nn/parallel/distributed.py"):
            model = frame.f_locals.get("self")
            return names_without_gradient(model, text) if model is not None else []
    return []


def chain_of(error: BaseException) -> list[BaseException]:
    """Return the error and its causes, since the script may have wrapped an exception in one of its own."""
    chain = [error]
    while len(chain) < 10 and (earlier := chain[-1].__cause__ or chain[-1].__context__):
        chain.append(earlier)
    return chain
