"""Folds a rank's events into the order of its passes, its epochs, its batches and its losses."""

import math
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean

from ..protocol import ring
from ..protocol.frames import Frame
from ..protocol.observations import Pass, Tally, Transition
from ..protocol.places import short_place
from ..protocol.ring import Event

_MOST_TRANSITIONS = 64
_AVERAGED_LOSSES = 10


class Passes:
    """The running totals of one rank's events. Give `take` every event, in the ring's order."""

    def __init__(self) -> None:
        self.loss: float | None = None
        self.epochs = 0  # passes over a loader that were trained on
        self._reports_loss = self._has_lost_some = False
        self._drawn_from = self._trained_on = -1  # the numbers of epochs
        self._samples, self._updates = 0, 0.0  # the samples drawn for the latest update, and that update's number
        self._samples_drawn = 0  # samples drawn since the last backward pass
        self._batch_sizes = Counter[int]()
        self._first_losses: list[float] = []
        self._last_losses: deque[float] = deque(maxlen=_AVERAGED_LOSSES)
        self._losses = self._nan_losses = 0
        self._last, self._counts = Pass("start"), Counter[Pass]()
        self._transitions: dict[tuple[Pass, Pass], tuple[Transition, int]] = {}  # with the site where each first came

    def take(self, event: Event) -> None:
        if event.kind in (ring.FORWARD, ring.BACKWARD):
            self._move_to(Pass("forward" if event.kind == ring.FORWARD else "backward", event.subject), event.detail)
            self._has_lost_some |= event.count != self._counts.total()
        if event.kind == ring.BATCH:
            self._drawn_from = event.subject
            self._samples_drawn += event.count
        elif event.kind == ring.BACKWARD:
            self._backward_begins(event.value)
        elif event.kind == ring.REPORTED_LOSS or (event.kind == ring.LOSS and not self._reports_loss):
            self._take_loss(event.value, is_reported=event.kind == ring.REPORTED_LOSS)

    def _backward_begins(self, updates: float) -> None:
        if self._drawn_from != self._trained_on:
            self._trained_on = self._drawn_from
            self.epochs += 1
        if updates != self._updates:
            if self._samples in self._batch_sizes or len(self._batch_sizes) < _MOST_TRANSITIONS:
                self._batch_sizes[self._samples] += 1
            self._samples, self._updates = 0, updates
        self._samples += self._samples_drawn
        self._samples_drawn = 0

    def _take_loss(self, loss: float, *, is_reported: bool) -> None:
        if is_reported and not self._reports_loss:
            self._reports_loss = True
            self._losses = self._nan_losses = 0
            self._first_losses.clear()
            self._last_losses.clear()
        self.loss = loss
        self._losses += 1
        if math.isnan(loss):
            self._nan_losses += 1
        elif math.isfinite(loss):
            self._last_losses.append(loss)
            if len(self._first_losses) < _AVERAGED_LOSSES:
                self._first_losses.append(loss)

    def tally(self, sites: Mapping[int, list[Frame]]) -> Tally:
        """Losses from several lines, as in a GAN, have no mean that would say anything."""
        backwards = (site for move, site in self._transitions.values() if move.after.direction == "backward")
        lines = {tuple(sites.get(site, [])) for site in backwards}
        usual, times = max(self._batch_sizes.items(), key=lambda pair: pair[1], default=(self._samples, 1))
        # An epoch's last batch may be smaller, and a script that reads ahead draws more for its first.
        larger, total = sum(seen for size, seen in self._batch_sizes.items() if size > usual), self._batch_sizes.total()
        tally = Tally(usual if 2 * times >= total >= 4 * larger else 0, self._losses, self._nan_losses)
        tally.at = short_place(next(iter(lines))) if len(lines) == 1 else ""
        count = min(self._losses // 4 or 1, len(self._last_losses))
        if count and self._losses > 1 and (len(lines) == 1 or self._reports_loss):
            tally.first_loss = fmean(self._first_losses[:count])
            tally.last_loss = fmean(list(self._last_losses)[-count:])
        return tally

    def _move_to(self, this: Pass, site: int) -> None:
        pair, step = (self._last, this), self._counts[self._last] - 1
        self._last = this
        self._counts[this] += 1
        if known := self._transitions.get(pair):
            known[0].count += 1
            known[0].last_step = step
        elif len(self._transitions) < _MOST_TRANSITIONS:
            self._transitions[pair] = Transition(*pair, 1, step, step), site

    def transitions(self, sites: Mapping[int, list[Frame]]) -> list[Transition]:
        """Return nothing once the ring has overflowed in the midst of passes, since the counts would be wrong."""
        known = () if self._has_lost_some else self._transitions.values()
        return [replace(transition, frames=sites.get(site, [])) for transition, site in known]
