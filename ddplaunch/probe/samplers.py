"""What a loader's samplers and data set say of themselves, by their attributes."""

import itertools
import sys
from types import GeneratorType
from typing import Any

from . import stacks
from .loaders import is_subset
from .tensors import measures
from .torch_api import private

_MOST_INDICES, _MOST_ATTRIBUTES, _FIRST_ITEMS = 256, 50, 8
_LONGEST_CHAIN = 5


class Samplers:
    """What the chain of samplers behind one iterator says of itself. Libraries wrap samplers in each other."""

    def __init__(self, iterator: Any) -> None:
        data, chain = sys.modules["torch.utils.data"], [private.index_sampler_of(iterator)]
        for outer in chain:
            if len(chain) < _LONGEST_CHAIN:
                chain += _inner_samplers(outer)[:1]
        shufflers = (link for link in chain if isinstance(link, data.RandomSampler) or numbers_of(link).get("shuffle"))
        self.shuffler: Any = next(shufflers, None)
        self.sharder: Any = next((link for link in chain if type(link) is data.DistributedSampler), None)
        if not {"num_replicas", "rank", "seed", "epoch"} <= numbers_of(self.sharder).keys():
            self.sharder = None
        wrappers = itertools.takewhile(lambda link: link is not self.shuffler, chain)
        self.may_set_own_epoch = any(map(_mentions_epochs, wrappers))
        self.is_plain = len(chain) == 2 and type(chain[1]) in (data.RandomSampler, data.SequentialSampler)
        self.samples: int = numbers_of(self.shuffler).get("num_samples", 0)  # in an epoch; 0 if unknown
        self.population: int = self.samples * numbers_of(self.shuffler).get("num_replicas", 1)  # on all ranks
        batchers = (link for link in chain if type(link) is data.BatchSampler and link.sampler is self.shuffler)
        self.batches = 0  # in an epoch; 0 if unknown
        if (batcher := next(batchers, None)) is not None:
            self.batches = (self.samples + (0 if batcher.drop_last else batcher.batch_size - 1)) // batcher.batch_size

    @property
    def seed(self) -> int | None:
        return self.sharder.seed + self.sharder.epoch if self.sharder is not None and self.sharder.shuffle else None


def _inner_samplers(outer: Any) -> list[Any]:
    """Find the samplers in `outer` by the usual names, or else by type. A generator holds them in its variables."""
    frame = outer.gi_frame if isinstance(outer, GeneratorType) else None
    held = stacks.variables_of(frame) if frame else getattr(outer, "__dict__", {})
    named = [held[name] for name in ("batch_sampler", "sampler", "self") if held.get(name) is not None]
    kind = sys.modules["torch.utils.data"].Sampler
    return named or [value for value in list(held.values())[:_MOST_ATTRIBUTES] if issubclass(type(value), kind)]


def _mentions_epochs(sampler: Any) -> bool:
    method = getattr(type(sampler), "__iter__", None)
    code = sampler.gi_code if isinstance(sampler, GeneratorType) else getattr(method, "__code__", None)
    return code is not None and "epoch" in " ".join(code.co_names)


def numbers_of(sampler: Any) -> dict[str, Any]:
    return {name: value for name, value in getattr(sampler, "__dict__", {}).items() if type(value) in (int, bool)}


def subsets_in(dataset: Any) -> list[Any]:
    """Return the Subsets that are wrapped around a data set, outermost first."""
    return [dataset, *subsets_in(dataset.dataset)] if is_subset(dataset) else []


def hash_of_subsets(subsets: list[Any]) -> int:
    some = [subset.indices[:: len(subset.indices) // _MOST_INDICES + 1] for subset in subsets]
    return measures.digest([list(map(int, indices)) for indices in some]) if subsets else 0


def state_of(value: Any, depth: int = 3) -> object:
    """Return a value that changes when a data set shuffles itself, loads another shard, or is told of a new epoch."""
    if type(value) in (int, float, bool, str):
        return value
    if type(value) in (list, tuple):
        return [state_of(item, min(depth - 1, 0)) for item in value[:_FIRST_ITEMS]] if depth > 0 else id(value)
    if type(value).__name__ == "ndarray":
        return id(value), value.flat[:_FIRST_ITEMS].tobytes()
    if type(value) is sys.modules["torch"].Tensor:
        return id(value), 0 if value.is_inference() else private.version_of(value)
    if depth > 0 and isinstance(value, sys.modules["torch.utils.data"].Dataset):
        attributes = list(getattr(value, "__dict__", {}).values())[:_MOST_ATTRIBUTES]
        return [state_of(item, depth - 1) for item in attributes]
    return id(value)
