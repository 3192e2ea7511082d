"""The optimizers that the script has made. None of them is kept alive."""

import sys
import weakref
from typing import Any, cast

from ..protocol import counters
from ..protocol.frames import Frame
from . import stacks
from .connection import Connection
from .torch_api import private
from .windows import Windows


def groups_of(optimizer: Any) -> Any:
    return getattr(optimizer, "param_groups", [])


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in groups_of(optimizer) for parameter in group["params"]]


class Optimizers:
    """The script's optimizers, held weakly, and the lines that made them. Hooks write it on the script's threads."""

    def __init__(self, connection: Connection, windows: Windows) -> None:
        self._values, self._windows = connection.page.values, windows
        self._by_id: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._lines: dict[int, Frame | None] = {}
        self._latest, self._version = 0, cast(int | None, None)  # the newest optimizer's id; a parameter's version
        self.made = 0
        self.stepped: set[int] = set()  # the ids of the optimizers that have stepped

    def optimizer_made(self, optimizer: Any, /, *_: Any, **__: Any) -> None:
        self._by_id[id(optimizer)] = optimizer
        self._lines = {key: line for key, line in self._lines.items() if key in self._by_id}
        self._lines[id(optimizer)] = stacks.own_line()
        self._latest, self._version = id(optimizer), None
        self.stepped = {key for key in self.stepped if key in self._by_id and key != id(optimizer)}
        self.made += 1
        first = (parameter for group in groups_of(optimizer) for parameter in group["params"][:1])
        if any(isinstance(parameter, sys.modules["torch"].nn.Parameter) for parameter in first):
            self._values[counters.HAS_OPTIMIZER] = 1
        self._windows.on_optimizer(optimizer)

    def living(self) -> list[Any]:
        return list(self._by_id.values())

    def line_of(self, optimizer: Any) -> Frame | None:
        return self._lines.get(id(optimizer))

    def parameters(self) -> list[Any]:
        return list({id(tensor): tensor for optimizer in self.living() for tensor in parameters_of(optimizer)}.values())

    def learning_rates(self, parameters: set[int] | None = None) -> list[float]:
        """Return the distinct learning rates of all groups, or of those that hold the parameters with these ids."""
        groups = [group for optimizer in self.living() for group in groups_of(optimizer)]
        if parameters is not None:
            groups = [group for group in groups if group["params"] and id(group["params"][0]) in parameters]
        rates = (group.get("lr") for group in groups)
        return list(dict.fromkeys(float(rate) for rate in rates if isinstance(rate, int | float)))

    def has_stepped_unseen(self) -> bool:
        """Whether a parameter has changed since the last call, as by a compiled step, which calls no hook.

        Without an optimizer this is always true, so that each backward pass counts as an update.
        """
        groups = groups_of(self._by_id.get(self._latest))
        trained = (parameter for group in groups for parameter in group["params"] if parameter.requires_grad)
        witness = next((weight for weight in trained if not sys.modules["torch"].nn.parameter.is_lazy(weight)), None)
        before, self._version = self._version, None if witness is None else private.version_of(witness)
        return witness is None or before not in (None, self._version)
