"""What an import has drawn from the system's entropy, each rank must draw afresh. What it has seeded must stay."""

import gc
import os
import random
import sys
import weakref
from typing import Any

_SMALLEST_ENTROPY = 1 << 32  # people choose smaller seeds


class Randomness:
    def __init__(self) -> None:
        """Watches Python's generators, which keep no trace of how they were seeded."""
        self._unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet()
        self._bit_generators: list[Any] = []
        self.is_seeded = False  # the global one, which Python reseeds in every fork
        self._originals = original, original_global = random.Random.seed, random.seed

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self._unseeded.add(generator) if a is None else self._unseeded.discard(generator)
            original(generator, a, version)

        def seed_global(a: Any = None, version: int = 2) -> None:
            self.is_seeded = a is not None
            original_global(a, version)

        random.Random.seed, random.seed = seed, seed_global  # type: ignore[method-assign,assignment]

    def stop_watching(self) -> None:
        random.Random.seed, random.seed = self._originals  # type: ignore[method-assign]
        if numpy_random := sys.modules.get("numpy.random"):
            kinds = set(numpy_random.BitGenerator.__subclasses__())
            self._bit_generators = [each for each in gc.get_objects() if type(each) in kinds and _is_unseeded(each)]

    def reseed(self) -> None:
        for generator in self._unseeded:
            generator.seed()
        for bits in self._bit_generators:
            bits.__init__()
        if (torch := sys.modules.get("torch")) and torch.default_generator.initial_seed() >= _SMALLEST_ENTROPY:
            torch.default_generator.seed()
        if processes := sys.modules.get("multiprocessing.process"):
            processes.current_process().authkey = os.urandom(32)


def _is_unseeded(bits: Any) -> bool:
    entropy = getattr(bits._seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy >= _SMALLEST_ENTROPY
