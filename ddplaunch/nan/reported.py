"""Takes the metrics that a script passes to `ddplaunch.report`. A NaN loss goes on to the watch."""

import functools
import math
from typing import Any

from ..probe import stacks
from ..probe.probe import Probe
from ..probe.stacks import Site
from ..probe.tensors.gate import readable_one
from ..protocol import counters, ring
from .origin.search import NanOrigins
from .records import NanMetric
from .watch import NanWatch, WatchState


class ReportedMetrics:
    """Warns once of each metric that is NaN. The script's threads call `take`; a GPU's numbers arrive on any thread."""

    def __init__(self, probe: Probe, watch: NanWatch, origins: NanOrigins) -> None:
        self._connection, self._gate, self._losses = probe.connection, probe.gate, probe.losses
        self._watch, self._origins = watch, origins
        self._warned: set[str] = set()

    def take(self, name: str, value: Any) -> None:
        if self._connection.settings.on_nan == "ignore":
            return
        receiver = functools.partial(self._arrived, name, self._watch.step, stacks.call_site())
        if hasattr(value, "numel"):
            if name == "loss" and not self._watch.drops_updates:  # examine first: a reported NaN ends the job
                self._origins.examine_reported(value)
            if (tensor := readable_one(value)) is not None and tensor.numel() == 1:
                self._gate.read([tensor], receiver)
            return
        try:
            number = math.fsum([value])  # unlike float(), leaves text alone
        except (TypeError, ValueError, OverflowError):
            return
        receiver([number])

    def _arrived(self, name: str, step: int, site: list[Site], numbers: list[float]) -> None:
        (value,) = numbers
        is_news = math.isnan(value) and self._watch.state is not WatchState.CLOSED
        if name != "loss":
            if is_news and name not in self._warned:
                self._warned.add(name)
                self._connection.send(NanMetric(name[:200], step))
            return
        self._connection.ring.append(ring.REPORTED_LOSS, count=step, value=value)
        if self._watch.drops_updates:
            self._watch.count_step("reported", math.isnan(value))
        elif is_news:
            self._watch.note_reported_nan(step, site)
        if not math.isnan(value) and not self._connection.page.values[counters.BACKWARDS]:
            self._losses.recent.append(value)
