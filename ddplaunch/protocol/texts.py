"""Which strings of a record are free text, such as a rank's output, and how to rewrite all of those."""

import copy
import dataclasses
import functools
import typing
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

Value = TypeVar("Value")

# Fields that only name something, and so may cross the store between nodes. Every other string is free text.
NAMING_FIELDS = frozenset(
    {
        # Places in the code
        *("at", "where", "place", "calls", "file", "function", "frames", "script", "thread", "phase"),
        # Hosts, GPUs and groups
        *("host", "hosts", "judge", "launcher", "gpu", "uuid", "backend", "store", "box"),
        # Parts of a model, operations and types
        *("name", "names", "parameter", "parameters", "unused_parameters", "unheld", "strays", "last_non_finite"),
        *("tensor", "wrapping", "sides", "dtype", "part", "module", "before", "after", "operation", "rivals"),
        *("exception", "signal"),
        # Files
        *("path", "paths", "places", "moments", "lock_file"),
        # Our own words
        *("kind", "subject", "detail", "why_not", "awaited", "state", "doing", "note"),
    }
)


class _Fields(NamedTuple):
    texts: list[str]
    records: list[str]


def _types_in(hint: Any) -> Iterator[Any]:
    yield hint
    for argument in typing.get_args(hint):
        yield from _types_in(argument)


@functools.cache
def _fields_of(kind: Any) -> _Fields:
    hints = typing.get_type_hints(kind)
    types = {field.name: list(_types_in(hints[field.name])) for field in dataclasses.fields(kind)}
    return _Fields(
        [name for name, held in types.items() if str in held and name not in NAMING_FIELDS],
        [name for name, held in types.items() if any(map(dataclasses.is_dataclass, held))],
    )


def text_fields(kind: type) -> list[str]:
    return _fields_of(kind).texts


def _with(record: Value, changes: dict[str, Any]) -> Value:
    if all(vars(record)[name] is value for name, value in changes.items()):
        return record
    changed = copy.copy(record)
    vars(changed).update(changes)
    return changed


def map_records(value: Value, change: Callable[[Any], Any]) -> Value:
    """A copy in which each record that has free text, however deep, has gone through `change`."""
    result: Any = value
    if isinstance(value, list):
        result = [map_records(item, change) for item in value]
    elif isinstance(value, dict):
        result = {key: map_records(item, change) for key, item in value.items()}
    elif dataclasses.is_dataclass(value):
        fields = _fields_of(result.__class__)
        result = _with(value, {name: map_records(vars(value)[name], change) for name in fields.records})
        result = change(result) if fields.texts else result
    return typing.cast(Value, result)


def map_own_texts(record: Value, change: Callable[[str], str]) -> Value:
    """Change the record's own texts, and not those of the records inside it."""
    return _with(record, {name: _map_strings(vars(record)[name], change) for name in text_fields(type(record))})


def map_texts(value: Value, change: Callable[[str], str]) -> Value:
    return map_records(value, lambda record: map_own_texts(record, change))


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    return change(value) if value and isinstance(value, str) else value
