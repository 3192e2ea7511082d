"""Whether a restarted attempt goes on from where an earlier one saved. It goes by values alone."""

import math
from collections.abc import Sequence
from typing import Literal

from ...protocol.checks import Check
from ...protocol.observations import RankView
from ...protocol.places import place_of
from ...protocol.verdicts import Finding, Policy
from .records import BeganAgain, Point, Points, RestartDiffers

_PRECISION = 0.01  # a checkpoint may hold the weights in a coarser type


def _distance(one: Point, other: Point) -> float:
    """Return the distance between two points' weights, as a share of the norm."""
    if one.layout != other.layout or not one.weights or len(one.weights) != len(other.weights):
        return math.inf
    norms = [norm or 1.0 for norm in one.weights[1::2] for _ in range(2)]
    return max(abs(a - b) / norm for a, b, norm in zip(one.weights, other.weights, norms, strict=True))


def _compare(now: Point, earlier: Points, rank: int) -> list[Finding]:
    saves = [save for save in earlier.saves if save.layout == now.layout and save.weights]
    saves = [save for save in saves if all(map(math.isfinite, save.weights))]  # nobody resumes non-finite weights
    if not (saves and now.weights):
        return []
    saved = min(reversed(saves), key=lambda save: _distance(save, now))
    from_first, from_saved = _distance(earlier.first, now), _distance(saved, now)
    is_certain = from_first == 0 < from_saved and not earlier.first.steps
    if is_certain or (from_saved > _PRECISION and not now.steps and not now.frame):
        level: Literal["warning", "note"] = "warning" if is_certain or not earlier.has_more_saves else "note"
        fact = BeganAgain(saves[-1].path, saves[-1].update, is_certain)
        return [Finding("not_resumed", [rank], [fact], where=place_of(saves[-1].frame), level=level)]
    if from_saved > (0 if earlier.has_more_saves else _PRECISION):  # the script has loaded something unknown to us
        return []
    at, lost = place_of(now.frame), []
    if saved.steps and now.steps is not None and now.steps != saved.steps:
        lost.append(RestartDiffers("steps", saved.steps, now.steps, at))
    rates = zip(saved.rates, now.rates, strict=False)
    lost += [RestartDiffers("rate", a, b, at) for a, b in rates if not math.isclose(a, b, rel_tol=0.02)][:1]
    if saved.batch and saved.batch != now.batch == earlier.first.batch:
        lost.append(RestartDiffers("data", saved.update, 0, at))
    if not lost:
        return []
    is_part_of_an_epoch = lost[0].what == "data" and saved.is_in_first_epoch
    return [Finding("resume_differs", [rank], [*lost], where=at, level="note" if is_part_of_an_epoch else "warning")]


def find_lost_state(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    for view in views:
        points = {seen.subject: seen for seen in view.observed(Points)}
        is_ready = len(points) == 2 and points["current"].first.rates
        if is_ready and (found := _compare(points["current"].first, points["earlier"], view.rank)):
            return found
    return []


CHECKS = [Check(find_lost_state, ("not_resumed", "resume_differs"))]
