"""Which of NumPy's generators come from entropy, and are still as it left them."""

import gc
from collections.abc import Callable
from types import ModuleType
from typing import Any

_USED = "seeds or draws from NumPy's random numbers"


class NumpyGenerators:
    """The NumPy generators that each rank must reseed. Ask `objection` after each import: it finds the new ones."""

    def __init__(self) -> None:
        self._random: Any = None
        self._draws: set[int] = set()
        self._has_new_draws = False
        self._sequences: list[Any] = []
        self._generators: list[tuple[Any, object]] = []  # each with the state that its entropy gave it

    def recording(self, randbits: Callable[[int], int]) -> Callable[[int], int]:
        """Wrap `randbits`, through which NumPy takes all its entropy, so that its draws are noted."""

        def record(count: int) -> int:
            draw = randbits(count)
            self._draws.add(draw)
            self._has_new_draws = True
            return draw

        return record

    def note_import(self, numpy_random: ModuleType) -> None:
        self._random = numpy_random
        bits = numpy_random.mtrand._rand._bit_generator
        self._sequences, self._generators = [bits._seed_seq], [(bits, _state_of(bits))]
        self._has_new_draws = False

    def is_used(self) -> bool:
        """Whether a generator that is to be reseeded has since been seeded, drawn from or split."""
        has_children = any(sequence.n_children_spawned for sequence in self._sequences)
        return has_children or any(_state_of(bits) != state for bits, state in self._generators)

    def objection(self) -> str:
        if self.is_used():
            return _USED
        if not self._has_new_draws:
            return ""
        self._has_new_draws = False
        kinds = {self._random.SeedSequence, *_descendants(self._random.BitGenerator)}
        found = [item for item in gc.get_objects() if type(item) in kinds]
        generators = [item for item in found if isinstance(item, self._random.BitGenerator)]
        self._sequences = [item for item in found if self._is_from_entropy(item)]
        self._generators = [
            (bits, _state_of(type(bits)(bits._seed_seq)))
            for bits in generators
            if self._is_from_entropy(bits._seed_seq)
        ]
        is_shared = len({sequence.entropy for sequence in self._sequences}) < len(self._sequences)
        is_derived = is_shared or any(sequence.spawn_key for sequence in self._sequences)
        return _USED if is_derived or self.is_used() or any(map(self._is_reseeded_in_place, generators)) else ""

    def _is_from_entropy(self, sequence: Any) -> bool:
        is_sequence = type(sequence) is self._random.SeedSequence
        return is_sequence and isinstance(sequence.entropy, int) and sequence.entropy in self._draws

    def _is_reseeded_in_place(self, bits: Any) -> bool:
        """`RandomState.seed()` takes entropy and keeps no sequence, so only the state tells."""
        if type(bits) is not self._random.MT19937 or bits._seed_seq is not None:
            return False
        key = bits.state["state"]["key"].tolist()
        return any(self._random.MT19937(draw).state["state"]["key"].tolist() == key for draw in self._draws)

    def reseed(self) -> None:
        """Give the generators new entropy in place, since the libraries hold these objects."""
        for sequence in self._sequences:
            sequence.__init__(pool_size=sequence.pool_size)
        for bits, _ in self._generators:
            bits.state = type(bits)(bits._seed_seq).state


def _state_of(bits: Any) -> object:
    return _without_arrays(bits.state)


def _without_arrays(value: Any) -> object:
    """Replace arrays with their bytes, since an array does not compare as a whole."""
    if isinstance(value, dict):
        return {name: _without_arrays(item) for name, item in value.items()}
    return value.tobytes() if hasattr(value, "tobytes") else value


def _descendants(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [descendant for child in children for descendant in (child, *_descendants(child))]
