"""Turns records into JSON, and back. The codec is our own, because a rank may have nothing installed."""

import dataclasses
import enum
import functools
import json
import re
import types
import typing
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:  # Python 3.10 lacks it, and only type checkers read it

    def dataclass_transform(**_):
        return lambda cls: cls


Decoded = TypeVar("Decoded")
_BY_TAG: dict[str, type["Message"]] = {}
# The tags of the `Unreadable` records made or received in this process. The launcher's loop takes and shows them.
unreadable_tags: set[str] = set()


@dataclass_transform(field_specifiers=(dataclasses.field,))
class Message:
    """Each subclass is a dataclass whose JSON names it, so that a reader need not know what comes next."""

    tag: ClassVar[str]
    fds: Sequence[int] = ()  # the descriptors that came with it

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, eq=False, repr=False)  # generating these for each class would slow every start
        cls.tag = re.sub(r"(?<=.)(?=[A-Z])", "_", cls.__name__).lower()
        assert cls.tag not in _BY_TAG, f"two messages are called {cls.__name__}"
        _BY_TAG[cls.tag] = cls

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


class Unreadable(Message):
    """Stands in for a record that could not be decoded, so that the message around it, and the next, still can.

    A process knows only the tags whose classes it has imported, and another node may run another release.
    """

    kind: str  # the record's tag, or empty if it had none

    def __post_init__(self) -> None:
        self.kind = str(self.kind)[:80]
        unreadable_tags.add(self.kind)


def _plain(value: object) -> object:
    return {"type": value.tag, **vars(value)} if isinstance(value, Message) else vars(value)


def dumps(value: object) -> str:
    return json.dumps(value, default=_plain, separators=(",", ":"))


def loads(kind: type[Decoded], text: str | bytes) -> Decoded:
    return decode(kind, json.loads(text))


def decode(kind: type[Decoded], data: Any) -> Decoded:
    """Rebuild a record from its JSON form. Unknown keys are dropped and missing ones take their default."""
    return typing.cast(Decoded, _decoder(typing.cast(Any, kind))(data))


@functools.cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        (only,) = (option for option in arguments if option is not types.NoneType)  # alternatives must be messages
        present = _decoder(only)
        return lambda data: None if data is None else present(data)
    if origin is list:
        item = _decoder(arguments[0])
        return lambda data: [item(entry) for entry in data]
    if origin is dict:
        key, item = arguments[0], _decoder(arguments[1])
        return lambda data: {key(name): item(entry) for name, entry in data.items()}
    if origin or not isinstance(kind, type):
        return lambda data: data
    if issubclass(kind, Message):
        return functools.partial(_decode_message, kind)
    if issubclass(kind, enum.Enum):
        return kind
    if issubclass(kind, tuple):  # a named tuple of plain values
        return lambda data: kind(*data)
    return _fields_decoder(kind) if dataclasses.is_dataclass(kind) else lambda data: data


def _decode_message(kind: Any, data: Any) -> Any:
    if "type" in data:
        if data["type"] not in _BY_TAG and kind.__subclasses__():  # the reader is ready for any of several kinds
            return Unreadable(data["type"])
        kind = _BY_TAG[data["type"]]
    return _fields_decoder(kind)(data)


@functools.cache
def _fields_decoder(kind: Any) -> Callable[[Any], Any]:
    hints = typing.get_type_hints(kind)
    fields = {field.name: _decoder(hints[field.name]) for field in dataclasses.fields(kind)}
    return lambda data: kind(**{name: fields[name](value) for name, value in data.items() if name in fields})
