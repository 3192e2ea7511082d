"""torch takes its entropy in C++, out of our sight. Only its default generator, as its import leaves it, is known."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any


class TorchGenerators:
    """Checks that imports leave torch's default generator untouched, so that each rank can reseed it."""

    def __init__(self) -> None:
        self._torch: Any = None
        self._first_state: list[int] = []

    def note_import(self, torch: ModuleType) -> None:
        if not hasattr(torch, "default_generator"):  # a stub, or a module of the script's with that name
            return
        self._torch = torch
        self._first_state = self._default_state()

    def _default_state(self) -> list[int]:
        return list(self._torch.default_generator.get_state().tolist())

    def objection(self, new_modules: Iterable[object]) -> str:
        if self._torch is None:
            return ""
        if self._default_state() != self._first_state:
            return "seeds or draws from torch's random numbers"
        kind, default = self._torch.Generator, self._torch.default_generator
        for module in new_modules:
            if type(module) is not ModuleType:
                continue
            if any(type(value) is kind and value is not default for value in vars(module).values()):
                return "makes a torch.Generator, whose seed may come from entropy"
        return ""

    def reseed(self) -> None:
        if self._torch:
            self._torch.default_generator.seed()
