"""Looks at the start of every epoch that is trained on: how its data is sharded, and whether it is shuffled anew."""

import math
import weakref
from dataclasses import dataclass, field
from typing import Any

from ...probe import stacks
from ...probe.loaders import Batch, LoaderEpoch, plain_indices, within
from ...probe.models import Model
from ...probe.patching import Hook
from ...probe.probe import Probe
from ...probe.samplers import Samplers, hash_of_subsets, numbers_of, state_of, subsets_in
from ...probe.tensors import measures
from ...probe.torch_api import private
from ...probe.windows import ALWAYS, Window
from ...protocol.frames import Frame
from .first_batches import FirstBatchesWatch, hash_on_cpu
from .records import EpochStart, Sharding, TrainedLoader
from .validation import ValidationWatch

_FIRST_INDICES = 6  # how many of an epoch's first indices are compared
_FEWEST_ORDERS = 10_000  # fewer indices prove a repeat only if they could come in this many orders
_TRAINED_ON, _WATCHED = 2, 16  # steps that an epoch must feed, and updates for which its next batch is awaited
_MOST_LOADERS, _KEPT_STARTS, _KEPT_EPOCHS = 8, 4, 8


@dataclass(eq=False)
class _Epoch:
    """What is known of one epoch. It keeps neither the data set nor a sampler alive."""

    loader: LoaderEpoch
    record: TrainedLoader  # filled in from this epoch's samplers
    owner: weakref.ref[Any] | None  # its data set, or for a list the sampler that holds it
    state: object
    seed: int | None
    samples: int  # the samples in a whole epoch, if known
    population: int  # how many samples there are to draw from
    length: int  # the data set's length, if it is not sharded
    optimizers: int  # optimizers made by its start: a sweep's next trial may well begin in the same order
    has_known_end: bool = False  # its number of batches is known
    may_set_own_epoch: bool = False  # a sampler that repeats another does so at the true end of an epoch
    first_indices: list[int] = field(default_factory=list)
    first_batch: list[int] | None = None  # a hash for each tensor
    steps: int = 0
    is_counted: bool = False

    @property
    def was_whole(self) -> bool:
        return self.loader.is_exhausted or 0 < self.samples <= self.loader.samples


def _repeats(earlier: _Epoch, later: _Epoch) -> bool | None:
    """Whether the order repeats, or None if unknown. Equal indices prove it only for one unchanged data set."""
    has_same_seed = earlier.seed is not None and earlier.seed == later.seed
    if later.loader.was_cut:  # its iterator is still in the order of an earlier epoch, so only the seed tells
        is_known = earlier.seed is not None and earlier.optimizers == later.optimizers and not later.may_set_own_epoch
        return has_same_seed if is_known else None
    compared = min(len(earlier.first_indices), len(later.first_indices))
    if earlier.first_indices[:compared] != later.first_indices[:compared]:
        return False
    is_telling = compared >= _FIRST_INDICES or math.perm(later.population, compared) >= _FEWEST_ORDERS
    if not (is_telling or (compared and has_same_seed)):
        return None
    if not earlier.was_whole or earlier.optimizers != later.optimizers:
        return None
    is_same_set = earlier.owner is not None and earlier.owner is later.owner and earlier.state == later.state
    return True if is_same_set or (earlier.first_batch and earlier.first_batch == later.first_batch) else None


class OrderWatch:
    """Compares the start of each trained epoch with the one before, and sends a record for each loader.

    The script's threads enter it, as they draw batches and begin backward passes.
    """

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._split_at: weakref.WeakKeyDictionary[Any, Frame | None] = weakref.WeakKeyDictionary()
        self._epochs: dict[int, _Epoch] = {}  # the latest few epochs, by their loader's number
        self._drawn_from: list[_Epoch] = []  # the epochs drawn from since the last backward pass
        # The calls that made a loader -> (record, last epoch, consecutive epochs in the same order).
        self._trained: dict[str, tuple[TrainedLoader, _Epoch, int]] = {}
        self._members: list[int] = []  # the ranks of the data-parallel group
        self._unwatched = 0
        self._window = Window([])
        probe.windows.add(
            Window(
                ALWAYS,
                on_model=self._model_wrapped,
                on_epoch=self._epoch_begins,
                on_epoch_end=self._epoch_ends,
                on_wrap_up=self._wrap_up,
            )
        )

    def split_made(self, subsets: Any, *_: Any, **__: Any) -> None:
        self._split_at.update(dict.fromkeys(subsets, stacks.own_line()))

    def _model_wrapped(self, model: Model) -> None:
        self._members = self._members if model.members is None else model.members

    def _epoch_begins(self, loader: LoaderEpoch, iterator: Any) -> None:
        samplers, dataset = Samplers(iterator), private.dataset_of(iterator)
        loader.begins_at += samplers.batches  # reached only if this iterator goes on for ever
        record = TrainedLoader(loader.calls, loader.frame, [])
        record.is_meant_to_shuffle = samplers.shuffler is not None
        record.has_set_epoch = "epoch" in numbers_of(samplers.shuffler)
        subsets, sharder = subsets_in(dataset), samplers.sharder
        if sharder is not None:
            split = next(filter(None, map(self._split_at.get, subsets)), None)
            record.sharding = Sharding(
                sharder.num_replicas, sharder.rank, sharder.total_size, hash_of_subsets(subsets), split
            )
        owner = loader.dataset or (weakref.ref(sharder) if sharder is not None and sharder.dataset is dataset else None)
        length = len(dataset) if samplers.is_plain and not subsets else 0
        epoch = _Epoch(
            loader,
            record,
            owner,
            state_of(dataset),
            samplers.seed,
            samplers.samples,
            samplers.population,
            length,
            self._probe.optimizers.made,
            has_known_end=bool(samplers.batches),
            may_set_own_epoch=samplers.may_set_own_epoch,
        )
        self._epochs.pop(loader.number, None)
        self._epochs = dict(list(self._epochs.items())[1 - _KEPT_EPOCHS :]) | {loader.number: epoch}
        self._watch_next_updates()

    def _watch_next_updates(self) -> None:
        windows = self._probe.windows
        earlier, updates = self._window, [range(windows.updates, windows.updates + _WATCHED)]
        self._window = Window(updates, on_batch=self._batch_drawn, on_backward=self._backward_begins)
        windows.replace(earlier, self._window)

    def _epoch_ends(self, loader: LoaderEpoch) -> None:
        epoch = self._epochs.get(loader.number)
        if epoch is None:
            return
        if epoch.steps and not epoch.is_counted and self._probe.losses.passes >= loader.first_step + _TRAINED_ON:
            self._count(epoch)  # the epoch was too short to be counted earlier
        if epoch.is_counted and epoch.record.subject in self._trained and epoch.length == loader.samples:
            self._trained[epoch.record.subject][0].whole_epoch = epoch.length

    def _batch_drawn(self, batch: Batch, content: Any) -> None:
        epoch = self._epochs.get(batch.epoch.number)
        if epoch is None or epoch.is_counted:
            return
        if epoch not in self._drawn_from:
            self._drawn_from = [*self._drawn_from[1 - _KEPT_EPOCHS :], epoch]
        if len(epoch.first_indices) < _FIRST_INDICES:
            dataset = batch.epoch.dataset and batch.epoch.dataset()
            epoch.first_indices += within(dataset, plain_indices(batch.indices))
        if epoch.first_batch is None:
            epoch.first_batch = hash_on_cpu(self._probe.gate, batch, content)
            if epoch.samples and not epoch.has_known_end and (indices := plain_indices(batch.indices)):
                batch.epoch.recurrence = batch.epoch.samples + epoch.samples - 2 * len(indices), indices

    def _backward_begins(self, _: Any) -> None:
        drawn_from, self._drawn_from = self._drawn_from, []
        for epoch in (epoch for epoch in drawn_from if not epoch.is_counted):
            epoch.steps += 1
            has_enough = len(epoch.first_indices) >= _FIRST_INDICES or epoch.steps >= _FIRST_INDICES
            if epoch.steps >= _TRAINED_ON and (has_enough or not epoch.first_indices or epoch.was_whole):
                self._count(epoch)
            elif epoch.steps < _FIRST_INDICES:  # one batch may feed many updates
                self._watch_next_updates()

    def _count(self, epoch: _Epoch) -> None:
        epoch.is_counted, place = True, epoch.record.subject
        if place not in self._trained and len(self._trained) == _MOST_LOADERS:
            self._unwatched += 1
            return
        record, earlier, in_a_row = self._trained.get(place, (epoch.record, None, 0))
        is_repeated = _repeats(earlier, epoch) if earlier else None
        in_a_row = in_a_row + 1 if is_repeated else 0
        self._trained[place] = record, epoch, in_a_row
        seeds = measures.digest([record.starts[record.epochs - 1].seeds if earlier else 0, epoch.seed])
        indices = measures.digest(epoch.first_indices) if epoch.first_indices else 0
        record.starts[record.epochs] = EpochStart(indices, measures.digest(epoch.first_batch), seeds)
        if record.epochs > _KEPT_STARTS:
            del record.starts[record.epochs - _KEPT_STARTS]
        is_news = record.repeats < in_a_row <= 2 or epoch.record.sharding != record.sharding
        record.epochs += 1
        record.reshuffled += is_repeated is False
        record.repeats = max(record.repeats, in_a_row)
        record.sharding, record.members = epoch.record.sharding, self._members
        if is_news or record.epochs.bit_count() <= 2:  # ever less often, since epochs may be very short
            self._probe.connection.send(record)

    def _wrap_up(self) -> None:
        for record, *_ in self._trained.values():
            record.until, record.other_loaders = self._probe.windows.updates, self._unwatched
            self._probe.connection.send(record)


def watch(probe: Probe) -> list[Hook]:
    FirstBatchesWatch(probe)
    ValidationWatch(probe)
    return [Hook("torch.utils.data.dataset:random_split", "data", "Its line", returned=OrderWatch(probe).split_made)]
