"""The variables of the user's frames, as short text. It reads no tensor's values, and calls none of the user's code."""

import itertools
import sys
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any

from ...origins import is_user_file
from ...protocol.frames import Variables
from .. import stacks
from ..torch_api import private

_MOST_FRAMES, _MOST_VARIABLES, _MOST_ITEMS, _LONGEST = 8, 50, 5, 80
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", dict: "{}"}


def _class_name(kind: type) -> str:
    return str(type.__dict__["__name__"].__get__(kind))  # a metaclass may override `__name__`


def _tensor(value: Any) -> str:
    with private.no_function_modes():  # the base class is asked, since a subclass may override these
        names = ("is_nested", "dtype", "device")
        is_nested, dtype, device = (getattr(private.TensorBase, name).__get__(value) for name in names)
        shape = "nested" if is_nested else list(private.TensorBase.shape.__get__(value))
    return f"{_class_name(type(value))} {shape} {str(dtype).removeprefix('torch.')} {device}"


def _text(value: Any, depth: int = 2) -> str:
    kind, torch, numpy = type(value), sys.modules.get("torch"), sys.modules.get("numpy")
    if any(kind is known for known in (str, bytes)):
        return repr(value[:_LONGEST]) + ("..." if len(value) > _LONGEST else "")
    is_short_integer = kind is int and value.bit_length() < 200
    if is_short_integer or any(kind is known for known in (bool, float, complex, type(None), range)):
        return repr(value)
    if any(kind is known for known in _BRACKETS):
        items = list(itertools.islice(value.items() if kind is dict else value, _MOST_ITEMS if depth else 0))
        texts = [
            ": ".join(_text(part, depth - 1) for part in item) if kind is dict else _text(item, depth - 1)
            for item in items
        ]
        if len(value) > len(items):
            texts.append(f"... {len(value)} in all")
        return ", ".join(texts).join(_BRACKETS[kind])
    if torch and type.__subclasscheck__(private.TensorBase, kind):
        return _tensor(value)
    if torch and (kind is torch.device or kind is torch.dtype or kind is torch.Size):
        return repr(value)
    if numpy and kind is numpy.ndarray:
        return f"ndarray {list(value.shape)} {value.dtype}"
    return f"<{_class_name(kind)}>"


def _is_a_definition(name: str, value: Any) -> bool:
    kinds = (ModuleType, FunctionType, BuiltinFunctionType, type)
    return name.startswith("__") or any(type.__subclasscheck__(kind, type(value)) for kind in kinds)


def _safe_text(value: Any) -> str:
    try:
        return _text(value)[: 3 * _LONGEST]
    except (RuntimeError, TypeError):  # the script has changed it meanwhile, or it is a tensor without a shape
        return f"<{_class_name(type(value))}>"


def shown_variables(innermost: FrameType | None) -> list[Variables]:
    stack = stacks.walk(innermost) if innermost else []
    own = [(frame, line) for frame, line in stack if is_user_file(frame.f_code.co_filename)][-_MOST_FRAMES:]
    found = []
    for frame, line in own:
        named = ((name, value) for name, value in stacks.variables_of(frame).items() if type(name) is str)
        values = [(name, value) for name, value in named if not _is_a_definition(name, value)][-_MOST_VARIABLES:]
        (place,) = stacks.frames_at([(frame.f_code.co_filename, line, frame.f_code.co_name)])
        found.append(Variables(place, {name: _safe_text(value) for name, value in values}))
    return found
