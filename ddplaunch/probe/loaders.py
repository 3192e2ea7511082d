"""Counts the batches of the script's data loaders, and keeps the indices of the latest. No batch is kept alive."""

import functools
import itertools
import sys
import weakref
from collections import Counter, deque
from collections.abc import Hashable, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..protocol import counters, ring
from ..protocol.crash_causes import EmptyLoader
from ..protocol.frames import Frame
from ..protocol.history import Epoch
from ..protocol.places import place_of
from . import stacks
from .connection import Connection
from .tensors.gate import Gate
from .tensors.nested import Keys, tensors_in
from .torch_api import private
from .windows import Windows

_MOST_FRAMES = 3
_MOST_INDICES, _MOST_UNDELIVERED, _KEPT_BATCHES, _KEPT_EPOCHS = 1024, 1024, 32, 4


@dataclass(eq=False)
class LoaderEpoch:
    """One pass of an iterator over a loader. It keeps neither alive."""

    number: int
    iterator: weakref.ref[Any]
    dataset: weakref.ref[Any] | None
    frame: Frame | None  # where the loader was made
    workers: int
    has_known_order: bool  # batches are delivered in the order in which they were asked for
    has_known_rows: bool  # a batch's rows are its indices
    calls: str = ""  # the calls that made the loader, since one helper may make all of a script's loaders
    ordinal: int = 0  # this epoch's number among those of loaders made at `frame`
    asked_for: dict[int, Any] = field(default_factory=dict)  # the indices of undelivered batches, by their number
    asked: int = 0  # batches asked for
    delivered: int = 0
    samples: int = 0  # samples delivered, as far as their indices are known
    is_exhausted: bool = False
    began: tuple[int, int] = (0, 0)  # (backward passes, other calls that may communicate) at the epoch's start
    ended: tuple[int, int] | None = None
    begins_at: int = 1  # the batch at which `on_epoch` is next told: one iterator may serve many epochs
    # If `begins_at` is unknown: (samples, first indices). An epoch begins when these recur after that many samples.
    recurrence: tuple[int, list[int]] | None = None
    first_step: int = 0  # backward passes made before the epoch's first batch
    was_cut: bool = False  # a rehearsal has ended the script's epoch early, and this iterator goes on


class Batch(NamedTuple):
    step: int  # the backward pass that it was drawn for, unless the script reads ahead
    epoch: LoaderEpoch
    indices: Any  # None if unknown
    parts: list[tuple[Keys, weakref.ref[Any], Any]]  # its tensors, with their shapes


class Loaders:
    """The script's data loaders and latest batches. Threads that draw batches write it; the probe's thread reads."""

    def __init__(self, connection: Connection, windows: Windows, gate: Gate) -> None:
        self._ring, self._values, self._windows, self._gate = connection.ring, connection.page.values, windows, gate
        self._made_at: weakref.WeakKeyDictionary[Any, list[Frame]] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self.epochs: dict[int, LoaderEpoch] = {}  # by the id of a living iterator
        self.batches = 0
        self.recent: deque[Batch] = deque(maxlen=_KEPT_BATCHES)  # only batches drawn with gradients on
        self.reads_ahead = False
        self.latest_batch = self.largest_earlier_batch = 0  # sizes, in elements
        self._latest: deque[LoaderEpoch] = deque(maxlen=_KEPT_EPOCHS)
        self._begun = Counter[str]()  # epochs, by their line
        self._send = connection.send

    def loader_made(self, _: None, loader: Any, /, *__: Any, **___: Any) -> None:
        if isinstance(loader, Hashable):
            self._made_at[loader] = stacks.own_frames()[-_MOST_FRAMES:]

    def epoch_begins(self, iterator: Any, /, loader: Any, first_iter: bool = False) -> None:
        if first_iter:  # the first reset, which follows the making of an iterator with workers
            return
        data = sys.modules["torch.utils.data"]
        frames = self._made_at.get(loader, []) if isinstance(loader, Hashable) else []
        self.epochs[id(iterator)] = epoch = LoaderEpoch(
            next(self._numbers),
            weakref.ref(iterator, functools.partial(self._iterator_gone, id(iterator))),
            weakref.ref(loader.dataset) if isinstance(loader.dataset, data.Dataset) else None,
            frames[-1] if frames else None,
            loader.num_workers,
            has_known_order=getattr(loader, "in_order", True) or not loader.num_workers,
            has_known_rows=loader.collate_fn is data.default_collate,
        )
        epoch.calls, epoch.began = " ".join(map(place_of, frames)), self._work()
        place = place_of(epoch.frame)
        self._begun[place] += 1
        epoch.ordinal = self._begun[place]
        self._latest.append(epoch)

    def _work(self) -> tuple[int, int]:
        values = self._values
        return int(values[counters.BACKWARDS]), int(values[counters.EXCHANGES] + values[counters.FORWARDS_WITHOUT_GRAD])

    def _iterator_gone(self, key: int, _: object) -> None:
        if epoch := self.epochs.pop(key, None):
            epoch.ended = epoch.ended or self._work()

    def indices_drawn(self, indices: Any, iterator: Any, /, *_: Any, **__: Any) -> None:
        if epoch := self.epochs.get(id(iterator)):
            epoch.asked_for[epoch.asked] = indices
            epoch.asked_for.pop(epoch.asked - _MOST_UNDELIVERED, None)
            epoch.asked += 1

    def batch_drawn(self, content: Any, asked_at: float, iterator: Any) -> None:
        self.batches += 1
        if not (epoch := self.epochs.get(id(iterator))):
            return
        number = getattr(iterator, private.BATCHES_RECEIVED, epoch.asked) - 1
        indices = epoch.asked_for.pop(number, None) if epoch.has_known_order else None
        samples = len(indices) if type(indices) is list else 0
        epoch.delivered += 1
        epoch.samples += samples
        self._ring.append(ring.BATCH, epoch.number, samples, epoch.workers, asked_at)
        batch = Batch(int(self._values[counters.BACKWARDS]), epoch, indices, [])
        if sys.modules["torch"].is_grad_enabled():
            if self.latest_batch > self.largest_earlier_batch:
                self.largest_earlier_batch = self.latest_batch
            self.latest_batch = 0
            for keys, tensor in tensors_in(content):
                if type(tensor) is sys.modules["torch"].Tensor:
                    batch.parts.append((keys, weakref.ref(tensor), tensor.shape))
                    self.latest_batch += tensor.numel()
            if epoch.delivered <= 2 and self.recent:
                self.reads_ahead = epoch.delivered == 2 and self.recent[-1].step == batch.step
            self.recent.append(batch)
        if self._gate.mailboxes:  # the latest loss has often arrived by now, while the script still holds its batch
            self._gate.deliver()
        has_recurred = epoch.recurrence and epoch.samples > epoch.recurrence[0] and indices == epoch.recurrence[1]
        if epoch.delivered == epoch.begins_at or has_recurred:
            epoch.first_step = batch.step
            self._windows.on_epoch(epoch, iterator)
        if self._windows.on_batch:
            self._windows.on_batch(batch, content)

    def cut_endless_epoch(self) -> None:
        """End the epoch of the iterator that was last trained on, so that its next batch begins a new one."""
        if self.recent:
            epoch = self.recent[-1].epoch
            epoch.begins_at, epoch.was_cut = epoch.delivered + 1, True
            self._windows.on_epoch_end(epoch)

    def no_batch_drawn(self, error: BaseException, iterator: Any) -> None:
        if isinstance(error, StopIteration) and (epoch := self.epochs.get(id(iterator))):
            epoch.is_exhausted, epoch.ended = True, epoch.ended or self._work()
            self._windows.on_epoch_end(epoch)
            if not epoch.delivered:
                batcher, dataset = private.index_sampler_of(iterator), private.dataset_of(iterator)
                self._send(self._as_empty(batcher, dataset, epoch.frame))

    # ---- For a job that is lost

    def _as_empty(self, batcher: Any, dataset: Any, frame: Frame | None) -> EmptyLoader:
        data, sampler = sys.modules["torch.utils.data"], getattr(batcher, "sampler", None)
        empty = EmptyLoader(place_of(frame), None, 1, 0, int(self._values[counters.BACKWARDS]))
        if isinstance(batcher, data.BatchSampler) and isinstance(sampler, Sized):
            empty.samples, empty.shards = len(sampler), getattr(sampler, "num_replicas", 1)
            empty.batch_size = batcher.batch_size if batcher.drop_last else 0
            empty.length = len(dataset) if isinstance(dataset, Sized) else None
        return empty

    def any_empty(self) -> EmptyLoader | None:
        for loader, frames in list(self._made_at.items()):
            batcher = getattr(loader, "batch_sampler", None)
            if isinstance(getattr(batcher, "sampler", None), Sized) and batcher is not None and not len(batcher):
                return self._as_empty(batcher, loader.dataset, frames[-1] if frames else None)
        return None

    def latest_epochs(self) -> list[Epoch]:
        return list(map(self._as_told, list(self._latest)))

    def _as_told(self, epoch: LoaderEpoch) -> Epoch:
        passes, calls = (now - then for now, then in zip(epoch.ended or self._work(), epoch.began, strict=True))
        drawn = place_of(epoch.frame), epoch.ordinal, epoch.delivered, epoch.is_exhausted, _length_of(epoch)
        return Epoch(*drawn, passes, bool(passes or calls), epoch.ended is not None and not epoch.is_exhausted)


def _length_of(epoch: LoaderEpoch) -> int:
    """Return the epoch's length in batches, or 0 where asking could run the script's code."""
    iterator, data = epoch.iterator(), sys.modules["torch.utils.data"]
    batcher: Any = None if iterator is None else private.index_sampler_of(iterator)
    if type(batcher) is not data.BatchSampler or type(batcher.sampler) is not data.DistributedSampler:
        return 0
    return len(batcher)


def is_subset(dataset: Any) -> bool:
    """Whether the data set is torch's own Subset, with indices that can be read without waiting for a GPU."""
    if type(dataset) is not sys.modules["torch.utils.data"].Subset:
        return False
    is_plain = type(dataset.indices).__name__ in ("list", "tuple", "range", "ndarray")
    return is_plain or getattr(dataset.indices, "is_cpu", False)


def within(dataset: Any, indices: list[int]) -> list[int]:
    """The indices in the data set that a Subset, as from `random_split`, was taken from."""
    while is_subset(dataset):
        dataset, indices = dataset.dataset, [int(dataset.indices[index]) for index in indices]
    return indices


def plain_indices(indices: Any) -> list[int]:
    """Return the integer indices. Keys of other kinds are the user's data, and an iterable data set has none."""
    batch = indices[:_MOST_INDICES] if type(indices) is list else [indices]
    return [int(index) for index in batch if type(index) is int or type(index).__name__ in ("int32", "int64")]
