"""Whether an exception that a rank has caught is behind a verdict."""

from collections.abc import Sequence
from dataclasses import replace

from ..protocol import facts
from ..protocol.observations import Caught, Fact, RankView
from ..protocol.probe import LeftTraining
from ..protocol.verdicts import Finding, Policy, Verdict
from .errors import classify
from .frames import short_place


def _fact(rank: int, caught: Caught) -> facts.CaughtException:
    return facts.CaughtException(rank, caught.headline, short_place(caught.frames), caught.step)


def _left_training(view: RankView) -> facts.CaughtException | None:
    for seen in view.observations:
        if isinstance(seen, LeftTraining) and classify(seen.headline) == "own":
            return facts.CaughtException(view.rank, seen.headline, short_place([seen.frame]), seen.step)
    return None


def _unusual(view: RankView) -> list[Caught]:
    """Latest first. An exception that went on to end the rank was seen on its way, too."""
    ended_at = short_place(view.ending.frames) if view.ending and view.ending.how == "raised" else ""
    kept = (each for each in reversed(view.caught) if not each.is_routine and classify(each.headline) == "own")
    return [each for each in kept if short_place(each.frames) != ended_at]


def _is_at_the_fault(caught: Caught, cause: Fact) -> bool:
    match cause:
        case facts.SkippedBackward(step=step):
            return step in (caught.step, caught.forwards - 1)
        case facts.NotAveraged(step=step):
            return caught.step == step
        case facts.Diverged(steps=steps):
            return caught.backwards == steps
    return False


def blame_caught(verdict: Verdict, views: Sequence[RankView]) -> Verdict:
    """It is the cause if a guilty rank caught it in the step of the fault, and no innocent rank did."""
    cause, blamed = verdict.facts[0], set(verdict.ranks)
    places: dict[tuple[str, int], list[int]] = {}
    for view in views:
        for caught in _unusual(view):
            places.setdefault((short_place(caught.frames), caught.step), []).append(view.rank)
    mention = None
    for view in views:
        if view.rank not in blamed:
            continue
        if isinstance(cause, facts.LeftEarly | facts.SkippedBackward | facts.Diverged) and (
            left := _left_training(view)
        ):
            return _caused_by(left, verdict)
        for caught in _unusual(view):
            ranks = places[short_place(caught.frames), caught.step]
            if len(ranks) < len(views) and blamed.issuperset(ranks):
                if _is_at_the_fault(caught, cause):
                    return _caused_by(_fact(view.rank, caught), verdict)
                mention = mention or _fact(view.rank, caught)
    return replace(verdict, facts=[cause, mention, *verdict.facts[1:]]) if mention else verdict


def _caused_by(caught: facts.CaughtException, verdict: Verdict) -> Verdict:
    symptom = verdict.facts[0]
    is_undecided = isinstance(symptom, facts.Diverged) and symptom.how == "undecided"
    said = [fact for fact in verdict.facts[is_undecided:] if not isinstance(fact, facts.LastCall)]
    said = [replace(fact, parameters=[]) if isinstance(fact, facts.NotAveraged) else fact for fact in said]
    return replace(
        verdict, ranks=[caught.rank] if is_undecided else verdict.ranks, facts=[caught, *said], where=caught.at
    )


def caught_before_crash(view: RankView) -> facts.CaughtException | None:
    recent = (each for each in _unusual(view) if each.backwards == view.backwards > 0)
    return next((_fact(view.rank, each) for each in recent), None)


def find_left_training(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    """Only once all have exited with 0. If others still needed that rank, there is a verdict for it."""
    left = [fact for view in views if (fact := _left_training(view))]
    if not left or any(view.exit_code != 0 for view in views):
        return []
    known = next((fact for fact in left if fact.headline), left[0])
    said: list[Fact] = [known, facts.TrainedNoMore()]
    return [Finding("caught_exception", [fact.rank for fact in left], said, where=known.at)]
