"""The processes that a script starts for its own training, as with `mp.spawn`. We are not their parent."""

import re
import signal
import time
from dataclasses import replace

from ...core.workers import is_missed, may_have_failed_parent
from ...protocol.observations import RankView
from . import autopsy
from .rank import Rank

# mp.spawn ends the other workers at once when one fails. If they still wait for it after this, nobody will.
_PARENT_REACTS_WITHIN = 5.0
_KILLED_WORKER = re.compile(r"process (\d+) terminated with signal (SIG\w+)")


class Workers:
    """Tracks the script's workers, and picks those to judge. Only the loop's thread enters it."""

    def __init__(self, *, may_be_judged: bool) -> None:
        """Workers replace their parent only in a job of one rank. Otherwise their steps merely count as progress."""
        self._may_be_judged = may_be_judged
        self._by_index: dict[int, Rank] = {}
        self._steps_before = 0
        self.unjudged: list[Rank] = []

    @property
    def candidates(self) -> list[Rank]:
        return [self._by_index[index] for index in sorted(self._by_index)]

    @property
    def living(self) -> list[Rank]:
        return [worker for worker in self.candidates if worker.is_probed]

    def add(self, worker: Rank) -> None:
        namesake = self._by_index.get(worker.view.rank)
        if namesake and namesake.probe:
            namesake.probe.read()  # it may have gone without our having heard
        self.unjudged = [other for other in self.unjudged if other.is_probed]
        if namesake and namesake.is_probed:  # several trials at once, whose workers cannot be told apart
            self.unjudged, self._by_index = [*self.unjudged, *self.living], {}
        if self.unjudged or not self._may_be_judged:
            self.unjudged.append(worker)
            return
        if self._begins_a_round(worker):
            gone = (other.view for other in self.candidates if not other.is_probed)
            self._steps_before += max((view.backwards for view in gone), default=0)
            self._by_index = {other.view.rank: other for other in self.living}
        worker.view.steps_before = self._steps_before
        self._by_index[worker.view.rank] = worker

    def _begins_a_round(self, worker: Rank) -> bool:
        """Workers are started in order, so one below a known index is a late caller, even if the others have gone."""
        index = worker.view.rank
        return index in self._by_index or (not self.living and index > max(self._by_index, default=-1))

    def in_place_of(self, parent: RankView) -> list[Rank]:
        """Return the workers to judge for their parent: none if they are mere helpers, or it went on without them."""
        workers = self.candidates
        if not any(worker.view.joined for worker in workers):
            return []
        if parent.failed:
            return workers if any(worker.view.failed for worker in workers) else []
        has_nan = any(worker.view.nan and worker.view.nan.parameters for worker in workers)
        if parent.has_finished() and (has_nan or not parent.updates):
            return workers if all(worker.view.exit_code == 0 for worker in workers) and not parent.alive else []
        return [worker for worker in workers if not self._is_tolerated(worker)] if self.living else []

    def _is_tolerated(self, worker: Rank) -> bool:
        """True if the worker has gone without finishing, and the others do without it."""
        return not worker.is_probed and worker.view.alive and not self._is_missed(worker)

    def _is_missed(self, worker: Rank) -> bool:
        return is_missed(worker.view, [other.view for other in self.living])

    def _has_failed_the_job(self, worker: Rank, ended_at: float, parent: RankView) -> bool:
        is_overdue = time.monotonic() - ended_at > _PARENT_REACTS_WITHIN
        return may_have_failed_parent(worker.view, parent) or (is_overdue and self._is_missed(worker))

    def settle(self, parent: RankView, oom_kills_before: int | None) -> None:
        """Piece together the exit codes of the workers that have gone."""
        killed = _KILLED_WORKER.search(parent.ending.headline) if parent.ending else None
        for index, worker in self._by_index.items():
            view, ending = worker.view, worker.view.ending
            if not parent.alive:
                worker.end_trials()
            if worker.is_probed or not view.alive:
                continue
            if ending and not ending.code:
                view.exit_code = 0
            elif killed and int(killed[1]) == index and killed[2] in signal.Signals.__members__:
                view.exit_code = -signal.Signals[killed[2]]
                autopsy.examine_death(worker, "", oom_kills_before)
            elif ending and self._has_failed_the_job(worker, ending.at, parent):
                view.exit_code = ending.code
                view.ending = replace(ending, how="raised") if ending.traceback else ending
            view.paused = False
            worker.clock.pause(view.quiet, time.monotonic())
