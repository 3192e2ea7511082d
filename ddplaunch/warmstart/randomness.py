"""A generator that was seen to take the system's entropy takes it afresh in each rank. No other is touched.

Where that would not give what a cold start gives, there is an objection, and each rank makes the import itself.
"""

import os
import random
import sys
import weakref
from collections.abc import Callable, Iterable
from types import FrameType, ModuleType
from typing import Any

from .numpy_generators import NumpyGenerators
from .torch_generators import TorchGenerators

AfterImport = Callable[[str, Callable[[ModuleType], object]], None]

_GO_BETWEENS = ("random", "secrets", "uuid")
# Ranks may share what these packages draw at import: names of attributes, a session's id, a key for children.
_HARMLESS_DRAWERS = ("torch", "transformers", "multiprocessing", "multiprocess", "opentelemetry")


class Randomness:
    """Watches generators in the scout. Call `stop_watching` in the template, and `reseed` in each fork of it."""

    def __init__(self, after_import: AfterImport) -> None:
        self._unseeded: weakref.WeakValueDictionary[int, random.Random] = weakref.WeakValueDictionary()
        self._numpy, self._torch = NumpyGenerators(), TorchGenerators()
        self._objection = ""
        self._is_watching = True
        self._originals: list[tuple[object, str, object]] = []
        self._watch_python()
        self._watch_entropy()
        after_import("numpy.random.bit_generator", self._watch_numpy)
        after_import("numpy.random", self._note_numpy)
        after_import("torch", self._note_torch)

    def _replace(self, owner: object, name: str, replacement: object) -> None:
        self._originals.append((owner, name, getattr(owner, name)))
        setattr(owner, name, replacement)

    def _watch_python(self) -> None:
        """Note how Python's generators are seeded, which they do not record. A fork reseeds the global one."""
        original_seed, original_setstate = random.Random.seed, random.Random.setstate
        global_generator = random._inst

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            if a is None:
                self._unseeded[id(generator)] = generator
            elif generator is global_generator:
                self._objection = "seeds Python's random numbers"
            else:
                self._unseeded.pop(id(generator), None)
            original_seed(generator, a, version)

        def setstate(generator: random.Random, state: Any) -> None:
            self._objection = "sets the state of a random generator"  # the state may or may not come from entropy
            original_setstate(generator, state)

        self._replace(random.Random, "seed", seed)
        self._replace(random.Random, "setstate", setstate)
        self._replace(random, "seed", global_generator.seed)
        self._replace(random, "setstate", global_generator.setstate)

    def _watch_entropy(self) -> None:
        original = os.urandom

        def urandom(size: int, /) -> bytes:
            drawer = _module_behind(sys._getframe(1))
            if drawer != NumpyGenerators.__module__ and drawer.partition(".")[0] not in _HARMLESS_DRAWERS:
                self._objection = f"takes entropy in {drawer}, which each rank must do itself"
            return original(size)

        self._replace(os, "urandom", urandom)
        self._replace(random, "_urandom", urandom)

    def _watch_numpy(self, module: ModuleType) -> None:
        if self._is_watching and hasattr(module, "randbits"):  # without it, NumPy's draws raise an objection
            self._replace(module, "randbits", self._numpy.recording(module.randbits))

    def _note_numpy(self, module: ModuleType) -> None:
        if self._is_watching:
            self._numpy.note_import(module)

    def _note_torch(self, module: ModuleType) -> None:
        if self._is_watching:
            self._torch.note_import(module)

    def is_numpy_used(self) -> bool:
        return self._numpy.is_used()

    def objection(self, new_modules: Iterable[object]) -> str:
        """After an import: why ranks that are forked now would not draw as in a cold start; empty if they would."""
        return self._objection or self._numpy.objection() or self._torch.objection(new_modules)

    def stop_watching(self) -> None:
        self._is_watching = False
        for owner, name, original in self._originals:
            setattr(owner, name, original)

    def reseed(self) -> None:
        for generator in list(self._unseeded.values()):
            random.Random.seed(generator)
        self._numpy.reseed()
        self._torch.reseed()
        if processes := sys.modules.get("multiprocessing.process"):
            processes.current_process().authkey = os.urandom(32)


def _module_behind(frame: FrameType) -> str:
    while frame.f_back and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))
