"""Watches the passes over a sharded loader in which nothing is trained."""

import sys
from typing import Any

from ...probe.loaders import LoaderEpoch
from ...probe.probe import Probe
from ...probe.samplers import Samplers
from ...probe.windows import ALWAYS, Window
from ...protocol.places import place_of
from .records import ShardedValidation

_MOST_LOADERS = 4


class ValidationWatch:
    """Notes whether a collective joins the ranks' results of each validation pass, and how much is padded."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._records: dict[str, ShardedValidation] = {}
        self._begun: dict[int, tuple[ShardedValidation, int]] = {}  # epoch -> (record, exchanges at its start)
        self._ended: list[tuple[ShardedValidation, int]] = []  # validations that ended since the last backward pass
        self._joined: set[str] = set()
        self._trained_on: set[str] = set()  # a later pass over one of these is no validation, as for batch norm in SWA
        self._until_training = Window([])
        probe.windows.add(
            Window(ALWAYS, on_epoch=self._epoch_begins, on_epoch_end=self._epoch_ends, on_wrap_up=self._settle)
        )

    def _epoch_begins(self, epoch: LoaderEpoch, iterator: Any) -> None:
        sharder, place = Samplers(iterator).sharder, epoch.calls
        if sharder is None or sharder.num_replicas < 2 or not place or place in self._trained_on:
            return
        if place not in self._records and len(self._records) < _MOST_LOADERS:
            length = len(sharder.dataset)
            padding = max(sharder.total_size - length, 0)
            self._records[place] = ShardedValidation(place, place_of(epoch.frame), length, padding, False)
        if record := self._records.get(place):
            self._begun = dict(list(self._begun.items())[-3:]) | {epoch.number: (record, self._probe.log.exchanges)}

    def _epoch_ends(self, epoch: LoaderEpoch) -> None:
        begun, windows = self._begun.pop(epoch.number, None), self._probe.windows
        if begun and self._probe.losses.passes > epoch.first_step:
            self._trained_on.add(begun[0].subject)
        is_evaluating = not sys.modules["torch"].is_grad_enabled()
        is_evaluating |= any(not module.training for module in self._probe.models.modules())
        if begun and is_evaluating and self._probe.losses.passes == epoch.first_step:
            self._ended = [*self._ended[-_MOST_LOADERS:], begun]
            windows.remove(self._until_training)
            self._until_training = Window(ALWAYS, on_backward=self._settle)
            windows.add(self._until_training)

    def _settle(self, *_: Any) -> None:
        self._probe.windows.remove(self._until_training)
        ended, self._ended = self._ended, []
        for record, exchanges in ended:
            is_joined = self._probe.log.exchanges > exchanges
            if record.subject in self._joined or (record.is_unjoined and not is_joined):
                continue
            record.is_unjoined = not is_joined
            if is_joined:
                self._joined.add(record.subject)
            self._probe.connection.send(record)
