"""The supervisor's part in checkpoints: what it tells the ranks' guards, and what it adds to a verdict."""

import contextlib
import math
import os
import threading
from collections.abc import Sequence
from dataclasses import replace

from ..checkpoints.aftermath import Aftermath
from ..checkpoints.atomic import partial_name
from ..checks.nan.records import StoppedBeforeWrite
from ..protocol import counters, facts
from ..protocol.observations import Fact
from ..protocol.verdicts import Verdict
from .output import Output
from .rank import Rank

_LONGEST_LOOK = 10.0  # a file system may hang


def brief(ranks: Sequence[Rank], unjudged: Sequence[Rank], *, is_stopping: bool) -> None:
    """Write into each rank's page what its guard cannot know by itself."""
    savers = [rank for rank in ranks if rank.has_saved_weights]
    nan_steps = [
        nan.step + 1 for rank in ranks if (nan := rank.view.nan) and nan.cause == "loss" and not nan.is_harmless
    ]
    for rank in (*ranks, *unjudged):
        if rank.probe and rank.is_probed:
            values = rank.probe.page.values
            values[counters.STEPS_BEFORE], values[counters.IS_UNJUDGED] = rank.view.steps_before, rank in unjudged
            values[counters.IS_ONLY_SAVER], values[counters.IS_STOPPING] = savers == [rank], is_stopping
            values[counters.PEERS_NAN_STEP] = max([values[counters.PEERS_NAN_STEP], *nan_steps])


class Checkpoints:
    def __init__(self, output: Output) -> None:
        self._output = output
        self.aftermath = Aftermath()
        self._facts: list[Fact] = []

    def end_attempt(self, verdict: Verdict, ranks: Sequence[Rank], *, is_one_node: bool) -> None:
        """Before the next attempt, which may resume from these files."""
        stops = [stop for rank in ranks for stop in rank.view.observed(StoppedBeforeWrite)]
        stopped_saves = [stop.path for stop in stops if stop.path and stop.act in ("save", "opened")]
        cut = [(rank.saving.path, rank.probe.pid) for rank in ranks if rank.probe and rank.saving.is_atomic]
        origins = (fact for fact in verdict.facts if isinstance(fact, facts.NanOrigin) and fact.trend_steps)
        sound_until = next((origin.step - origin.trend_steps for origin in origins), math.inf)
        found = self._facts = []

        def look() -> None:
            with self._output.shielded("looking at checkpoints"):
                for path, pid in cut:
                    with contextlib.suppress(OSError):
                        os.unlink(partial_name(path, pid))
                found.extend(self.aftermath.conclude(stopped_saves, sound_until, is_one_node=is_one_node))

        thread = threading.Thread(target=look, daemon=True)
        thread.start()
        thread.join(_LONGEST_LOOK)

    def add_to(self, verdict: Verdict) -> Verdict:
        """Each node says that of its own files."""
        said = [fact for fact in self._facts if verdict.kind != "ok" or isinstance(fact, facts.FilesKept)]
        return replace(verdict, facts=[*verdict.facts, *said])
