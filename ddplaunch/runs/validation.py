"""Checks stored JSON against its dataclass, since a file on disk may hold anything."""

import dataclasses
import functools
import types
import typing
from typing import Any

_DEEPEST = 64
_LARGEST_WHOLE_NUMBER = 2**63
_LARGEST_REAL_NUMBER = 1e11  # as a time this is in the year 5138, which every calendar function still takes


def fault_in(kind: type, data: object) -> str:
    """Say what is wrong with `data`, or return "". Unknown keys pass, since a later release may add some."""
    if _is_too_deep(data):
        return "it is nested too deeply"
    return _fault(kind, data, "")


def _is_too_deep(data: object) -> bool:
    level = [data]
    for _ in range(_DEEPEST):
        lists = (node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list))
        level = [item for items in lists for item in items]
    return bool(level)


def _fault(kind: Any, data: Any, place: str) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        faults = [_fault(option, data, place) for option in arguments]
        return faults[0] if all(faults) else ""
    if origin is list and isinstance(data, list):
        parts = [(arguments[0], item, f"{place}[{index}]") for index, item in enumerate(data)]
    elif origin is dict and isinstance(data, dict):
        parts = [(arguments[1], item, place) for item in data.values()]
    elif _is_record(kind) and isinstance(data, dict):
        prefix = f"{place}." if place else ""
        kinds, required = _fields_of(kind)
        if missing := [name for name in required if name not in data]:
            return f"{prefix}{missing[0]} is missing"
        parts = [(kinds[name], item, prefix + name) for name, item in data.items() if name in kinds]
    else:
        return "" if _fits(kind, data) else f"{place or 'it'} has an impossible value"
    return next(filter(None, (_fault(*part) for part in parts)), "")


def _is_record(kind: object) -> bool:
    return dataclasses.is_dataclass(kind)


def _fits(kind: Any, value: Any) -> bool:
    if kind is float:
        return type(value) in (int, float) and abs(value) < _LARGEST_REAL_NUMBER
    if kind is int:
        return type(value) is int and abs(value) < _LARGEST_WHOLE_NUMBER
    if kind in (str, bool, types.NoneType):
        return type(value) is kind
    needs_container = typing.get_origin(kind) in (list, dict) or _is_record(kind)
    return not needs_container


@functools.cache
def _fields_of(kind: Any) -> tuple[dict[str, Any], list[str]]:
    """Return each field's type, and the names of the fields without a default."""
    required = [
        field.name
        for field in dataclasses.fields(kind)
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
    ]
    return typing.get_type_hints(kind), required
