"""Whether an exception that a rank has caught is behind a verdict."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..protocol import facts
from ..protocol.observations import Caught, Fact, RankView
from ..protocol.places import place_of, short_place
from ..protocol.probe import LeftTraining
from ..protocol.verdicts import Finding, Policy, Verdict
from .errors import classify

_LONGEST_ACCUMULATION = 8  # backward passes that may go by before a cut-short pass shows


def _fact(rank: int, caught: Caught) -> facts.CaughtException:
    return facts.CaughtException(rank, caught.headline, short_place(caught.frames), caught.step)


def _left_training(view: RankView) -> facts.CaughtException | None:
    for seen in view.observed(LeftTraining):
        if classify(seen.headline) == "own":
            return facts.CaughtException(view.rank, seen.headline, place_of(seen.frame), seen.step)
    return None


def _unusual(view: RankView) -> list[Caught]:
    """Return the rank's own rare exceptions, latest first, without the one that went on to end it."""
    ended_at = short_place(view.ending.frames) if view.ending and view.ending.how == "raised" else ""
    kept = (caught for caught in reversed(view.caught) if not caught.is_routine and classify(caught.headline) == "own")
    return [caught for caught in kept if short_place(caught.frames) != ended_at]


def _is_at_the_fault(caught: Caught, cause: Fact) -> bool:
    """A rank's own small errors, such as a folder that exists, may come in the same step as its extra barrier."""
    match cause:
        case facts.SkippedBackward(step=step):
            return step in (caught.step, caught.forwards - 1)
        case facts.NotAveraged(step=step):
            return caught.step == step
        case facts.Diverged(how=how, steps=steps):
            if caught.is_from_a_pass:
                return 0 <= steps - caught.backwards <= _LONGEST_ACCUMULATION
            return how == "left_out" and caught.backwards == steps
    return False


def blame_caught(verdict: Verdict, views: Sequence[RankView]) -> Verdict:
    """An exception is the cause if only some ranks caught it, in the fault's step. An earlier one is only mentioned."""
    cause, blamed = verdict.facts[0], set(verdict.ranks)
    for view in views:
        if view.rank in blamed and (left := _left_training(view)):
            gone = (fact for fact in verdict.facts if isinstance(fact, facts.LeftEarly))
            said: list[Fact] = [facts.LeftEarly(fact.ranks, fact.has_exited) for fact in gone]  # no skip is blamed
            return _caused_by(left, replace(verdict, facts=said or verdict.facts), verdict.ranks)
    alike: dict[tuple[str, int], dict[int, Caught]] = defaultdict(dict)
    for view in views:
        for caught in _unusual(view):
            alike[short_place(caught.frames), caught.step][view.rank] = caught
    mention = None
    for by_rank in alike.values():
        rank, caught = next(iter(by_rank.items()))
        is_guilty = blamed.issuperset(by_rank)
        if len(by_rank) < len(views) and (is_guilty or caught.is_from_a_pass):
            if _is_at_the_fault(caught, cause):
                return _caused_by(_fact(rank, caught), verdict, sorted(by_rank))
            mention = mention or _fact(rank, caught)
    return replace(verdict, facts=[cause, mention, *verdict.facts[1:]]) if mention else verdict


def _caused_by(caught: facts.CaughtException, verdict: Verdict, ranks: list[int]) -> Verdict:
    kept = verdict.facts if ranks == verdict.ranks else verdict.facts[1:]  # the first fact is about the old ranks
    said = [fact for fact in kept if not isinstance(fact, facts.LastCall)]
    said = [replace(fact, parameters=[]) if isinstance(fact, facts.NotAveraged) else fact for fact in said]
    return replace(verdict, ranks=ranks, facts=[caught, *said], where=caught.at)


def caught_before_crash(view: RankView) -> facts.CaughtException | None:
    recent = (caught for caught in _unusual(view) if caught.backwards == view.backwards > 0)
    return next((_fact(view.rank, caught) for caught in recent), None)


def find_left_training(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    """Report ranks that left training, once all have exited with 0. If others needed them, a verdict says so."""
    left = [fact for view in views if (fact := _left_training(view))]
    if not left or any(view.exit_code != 0 for view in views):
        return []
    ranks = [fact.rank for fact in left]
    return [Finding("caught_exception", ranks, [left[0], facts.TrainedNoMore()], where=left[0].at, level="note")]
