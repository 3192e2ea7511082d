"""Watches the order in which training reads its data: how it is sharded, and whether it is shuffled anew."""

import sys
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from ..protocol.frames import Frame
from ..protocol.samples import Reshuffling, Sharding
from . import stacks
from .batches import Batches
from .connection import Connection
from .fingerprints import content_of, digest, tensors_in
from .loaders import Reading, is_subset, plain_indices
from .weights import Weights

_FEWEST_INDICES, _MOST_INDICES = 8, 256
_MOST_COMPARISONS = 3
_TRAINED_ON, _WATCHED = 2, 16  # updates


@dataclass
class _Pass:
    reading: Reading
    optimizers: int  # made by its start: the next trial of a sweep may well begin in the same order
    first_indices: list[int] = field(default_factory=list)
    first_contents: list[list[int]] = field(default_factory=list)  # of two batches, a hash for each tensor
    updates: int = 0
    is_exhausted: bool = False


@dataclass
class _Iterator:
    """One iterator over a loader."""

    frame: Frame | None
    shuffler: dict[str, Any] | None  # the attributes of its shuffling sampler that are numbers
    sharding: Sharding | None
    current: _Pass | None = None


class Samplers:
    def __init__(self, connection: Connection, weights: Weights, batches: Batches) -> None:
        self._connection, self._weights, self._batches = connection, weights, batches
        self.forget()

    def forget(self) -> None:
        self._made_at: weakref.WeakKeyDictionary[Any, Frame | None] = weakref.WeakKeyDictionary()
        self._iterators: weakref.WeakKeyDictionary[Any, _Iterator] = weakref.WeakKeyDictionary()
        self._latest: _Iterator | None = None  # to give a batch
        self._trained: dict[Frame | None, _Pass] = {}  # the last such pass, by the loader's line
        self._comparisons, self._has_told_sharding = 0, False
        self.is_watching = True  # not in the rest of a pass whose beginning has told all
        self.members: list[int] = []  # of the data-parallel group

    def loader_made(self, _: None, loader: Any, *__: Any, **___: Any) -> None:
        if isinstance(loader, Hashable):
            self._made_at[loader] = stacks.own_line()

    def split_made(self, subsets: Any, *_: Any, **__: Any) -> None:
        self._made_at.update(dict.fromkeys(subsets, stacks.own_line()))

    def _line_of(self, made: Any) -> Frame | None:
        return self._made_at.get(made) if isinstance(made, Hashable) else None

    def reading_begins(self, iterator: Any, loader: Any, *_: Any, **__: Any) -> None:
        data, samplers = sys.modules["torch.utils.data"], _samplers_of(loader)
        shufflers = [
            each for each in samplers if isinstance(each, data.RandomSampler) or _numbers_of(each).get("shuffle")
        ]
        sharder = next((each for each in samplers if type(each) is data.DistributedSampler), None)
        frame = self._line_of(loader)
        sharding = (
            self._sharding(sharder, loader.dataset, frame)
            if sharder is not None and not self._has_told_sharding
            else None
        )
        self._iterators[iterator] = _Iterator(frame, _numbers_of(shufflers[0]) if shufflers else None, sharding)

    def _sharding(self, sampler: Any, dataset: Any, loader: Frame | None) -> Sharding | None:
        subsets, seed = [], sampler.seed + sampler.epoch if sampler.shuffle else None
        while is_subset(dataset):
            subsets.append(dataset)
            dataset = dataset.dataset
        some = [each.indices[:: len(each.indices) // _MOST_INDICES + 1] for each in subsets]
        subset = digest([list(map(int, indices)) for indices in some]) if subsets else 0
        split = next(filter(None, map(self._line_of, subsets)), None)
        is_plain = all(type(number) is int for number in (sampler.num_replicas, sampler.rank, seed or 0))
        return (
            Sharding([], sampler.num_replicas, sampler.rank, sampler.total_size, subset, seed, loader, split)
            if is_plain
            else None
        )

    def indices_drawn(self, indices: Any, iterator: Any, reading: Reading) -> None:
        if watched := self._iterators.get(iterator):
            if not watched.current or watched.current.reading is not reading:
                watched.current, self.is_watching = _Pass(reading, self._weights.optimizers_made), True
            if len(watched.current.first_indices) < _FEWEST_INDICES and watched.shuffler is not None:
                watched.current.first_indices += plain_indices(indices)

    def batch_drawn(self, batch: Any, iterator: Any) -> None:
        watched = self._latest = self._iterators.get(iterator)
        if watched and watched.current:
            self._batches.batch_drawn(batch, watched.frame)
            if len(watched.current.first_contents) < 2 and watched.shuffler is not None and self._is_comparing:
                on_cpu = (tensor for tensor in tensors_in(batch) if tensor.is_cpu)
                watched.current.first_contents.append([digest(content_of(tensor).item()) for tensor in on_cpu])

    def reading_ends(self, error: BaseException, iterator: Any) -> None:
        if isinstance(error, StopIteration) and (watched := self._iterators.get(iterator)) and watched.current:
            watched.current.is_exhausted = True

    @property
    def _is_comparing(self) -> bool:
        return self._comparisons < _MOST_COMPARISONS

    def updated(self) -> None:
        watched, self._latest = self._latest, None
        if not (watched and watched.current):
            return
        watched.current.updates += 1
        self.is_watching = watched.current.updates < _WATCHED
        if watched.current.updates < _TRAINED_ON or watched.current is self._trained.get(watched.frame):
            return
        if watched.sharding and not self._has_told_sharding:
            watched.sharding.members = self.members
            self._connection.send(watched.sharding)
        self._has_told_sharding = True
        if (
            watched.shuffler is not None
            and self._is_comparing
            and len(watched.current.first_indices) >= _FEWEST_INDICES
        ):
            earlier, self._trained = self._trained.get(watched.frame), {watched.frame: watched.current}
            is_whole = earlier and (
                earlier.is_exhausted or earlier.reading.drawn >= watched.shuffler.get("num_samples", sys.maxsize)
            )
            if earlier and is_whole and earlier.optimizers == watched.current.optimizers:
                self._compare(earlier, watched.current, watched)

    def _compare(self, earlier: _Pass, later: _Pass, watched: _Iterator) -> None:
        self._comparisons += 1
        is_repeated = earlier.first_indices == later.first_indices
        # Labels survive augmentation. If nothing in the batch does, the data set may be shuffling itself.
        before, now = (list(zip(*each.first_contents, strict=False)) for each in (earlier, later))
        is_seen_again = any(one == other and len(set(one)) > 1 for one, other in zip(before, now, strict=False))
        if not is_repeated or is_seen_again:
            self._connection.send(Reshuffling(is_repeated, "epoch" in (watched.shuffler or {}), watched.frame))
            self._comparisons = _MOST_COMPARISONS if is_repeated else self._comparisons


def _samplers_of(loader: Any) -> list[Any]:
    """Outermost first: libraries wrap them in each other."""
    found = [loader]
    while len(found) < 6:
        attributes = getattr(found[-1], "__dict__", {})
        inner = next(
            (attributes[name] for name in ("batch_sampler", "sampler") if attributes.get(name) is not None), None
        )
        if inner is None:
            break
        found.append(inner)
    return found[1:]


def _numbers_of(sampler: Any) -> dict[str, Any]:
    return {name: value for name, value in getattr(sampler, "__dict__", {}).items() if type(value) in (int, bool)}
