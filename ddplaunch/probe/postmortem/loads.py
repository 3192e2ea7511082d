"""Notes whether a rank has loaded a checkpoint before it trains, since ranks that resume unequally deadlock later."""

import sys
from typing import Any

from ...protocol.crash_causes import LoadedBeforeTraining
from ...protocol.places import place_of
from .. import stacks
from ..probe import Probe
from ..windows import ALWAYS, Window


class Loads:
    """The `load_state_dict` calls before the first backward pass. Only the script's thread enters it."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._modules: dict[int, str] = {}  # the line of the load, by the id of the module's last parameter
        self._optimizer_at: str | None = None
        self._window = Window(ALWAYS, on_backward=self._training_begins)
        probe.windows.add(self._window)

    def module_loaded(self, module: Any, /, *_: Any, **__: Any) -> None:
        if self._window.is_open and (parameters := list(sys.modules["torch"].nn.Module.parameters(module))):
            self._modules[id(parameters[-1])] = place_of(stacks.own_line())

    def optimizer_loaded(self, /, *_: Any, **__: Any) -> None:
        if self._window.is_open:
            self._optimizer_at = place_of(stacks.own_line())

    def _training_begins(self, _: Any) -> None:
        self._probe.windows.remove(self._window)
        trained = map(id, self._probe.optimizers.parameters() if self._modules else [])
        at = next((self._modules[key] for key in trained if key in self._modules), self._optimizer_at)
        if at is not None:
            self._probe.connection.send(LoadedBeforeTraining(self._optimizer_at or at, self._optimizer_at is not None))
