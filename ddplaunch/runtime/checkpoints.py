"""The supervisor's part in checkpoints: what it tells the ranks' guards, and what it adds to a verdict."""

import contextlib
import copy
import math
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..checkpoints.aftermath import Aftermath
from ..checkpoints.atomic import partial_name
from ..checkpoints.records import WeightsRecovered
from ..nan.records import StoppedBeforeWrite
from ..protocol import counters, facts
from ..protocol.observations import Fact
from ..protocol.verdicts import Verdict
from .loop import Loop
from .ranks.rank import Rank
from .reporting.output import Output

_LONGEST_LOOK = 10.0  # a file system may hang
_POLL = 0.05


def only_saver(ranks: Sequence[Rank]) -> Rank | None:
    """Return the one rank that saves the weights, once it is clear that no peer's part of its first save is to come."""
    pages = {rank: rank.probe.page.values for rank in ranks if rank.probe}
    # Updates are read before saves, so that a peer cannot save unseen between the two readings.
    updates = {rank: values[counters.UPDATES] for rank, values in pages.items()}
    savers = [rank for rank, values in pages.items() if values[counters.UPDATE_AFTER_FIRST_SAVE]]
    if len(savers) != 1:
        return None
    # The first update after a save may need nothing of the peers. By the second, ranks of one model have met.
    (saver,) = savers
    return saver if updates[saver] > pages[saver][counters.UPDATE_AFTER_FIRST_SAVE] else None


def brief(ranks: Sequence[Rank], unjudged: Sequence[Rank], *, is_stopping: bool) -> None:
    """Write into each rank's page what its guard cannot know by itself."""
    saver = only_saver(ranks)
    nan_steps = [
        nan.step + 1 for rank in ranks if (nan := rank.view.nan) and nan.cause == "loss" and not nan.is_harmless
    ]
    for rank in (*ranks, *unjudged):
        if rank.probe and rank.is_probed:
            values = rank.probe.page.values
            values[counters.STEPS_BEFORE], values[counters.IS_UNJUDGED] = rank.view.steps_before, rank in unjudged
            values[counters.IS_ONLY_SAVER], values[counters.IS_STOPPING] = rank is saver, is_stopping
            values[counters.PEERS_NAN_STEP] = max([values[counters.PEERS_NAN_STEP], *nan_steps])


class Checkpoints:
    """Reviews the saves after each attempt. The loop enters it; a thread reads the files and may outlast the wait."""

    def __init__(self, loop: Loop, output: Output) -> None:
        self._loop, self._output = loop, output
        self._is_moving = False
        self.aftermath = Aftermath()
        self._facts: list[Fact] = []

    def end_attempt(self, verdict: Verdict, ranks: Sequence[Rank], *, is_one_node: bool) -> None:
        """Look at the attempt's files. Call this before the next attempt, which may resume from them."""
        stops = [stop for rank in ranks for stop in rank.view.observed(StoppedBeforeWrite)]
        stopped_saves = [stop.path for stop in stops if stop.path and stop.act in ("save", "opened")]
        cut = [(rank.saving.path, rank.probe.pid) for rank in ranks if rank.probe and rank.saving.is_atomic]
        origins = (fact for fact in verdict.facts if isinstance(fact, facts.NanOrigin) and fact.trend_steps)
        sound_until = next((origin.step - origin.trend_steps for origin in origins), math.inf)
        found = self._facts = []
        ended = copy.deepcopy(self.aftermath)
        self.aftermath.hear(WeightsRecovered(""))

        def look() -> None:
            self._is_moving = True
            with self._output.shielded("setting a folder aside"):
                found.extend(ended.set_aside(stopped_saves))
            self._is_moving = False
            with self._output.shielded("looking at checkpoints"):
                for path, pid in cut:
                    with contextlib.suppress(OSError):
                        os.unlink(partial_name(path, pid))
                found.extend(ended.conclude(stopped_saves, sound_until, is_one_node=is_one_node))

        thread = threading.Thread(target=look, daemon=True)
        thread.start()
        thread.join(_LONGEST_LOOK)

    def after_moves(self, action: Callable[[], None]) -> None:
        """Hold a restart back, since a rename cannot be called off, and a resume must not pick its folder."""
        if self._is_moving:
            self._output.warn("setting aside", "the restart waits for an unfinished checkpoint folder to be renamed")
            self._loop.call_later(_POLL, lambda: self.after_moves(action))
        else:
            action()

    def add_to(self, verdict: Verdict) -> Verdict:
        """Add the facts about this node's own checkpoint files to the verdict."""
        even_after_success = facts.FilesKept | facts.NonFiniteFiles
        said = [fact for fact in self._facts if verdict.kind != "ok" or isinstance(fact, even_after_success)]
        return replace(verdict, facts=[*verdict.facts, *said])
