"""Verdicts and findings about NaN: on which rank, and in which step, it began."""

import math
from collections.abc import Sequence

from ..protocol import facts
from ..protocol.checks import Check
from ..protocol.observations import Fact, NanEvidence, RankView
from ..protocol.places import short_place
from ..protocol.verdicts import Finding, Policy, Verdict
from .origin.judge import origin_of, traced_in, where_born
from .policy import UPDATES_ON_NAN, NanState, lost_ranks, nan_states
from .records import (
    BeganRuined,
    EndedWithNan,
    FirstNan,
    HarmlessNan,
    MayBeATrial,
    MayGoOnAfterNan,
    NanLosses,
    NanStreak,
    NanWeights,
    OneOfSeveralModels,
    RecoveredFromNan,
    StoppedBeforeWrite,
)


def find_nan(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    if lost := judge_nan(views, policy):
        said = [fact for fact in lost.facts if not isinstance(fact, MayGoOnAfterNan | MayBeATrial)]
        said.append(facts.JobGoesOn())
        return [] if policy.stop_on_nan else [Finding("nan", lost.ranks, said, where=lost.where)]
    found, states = [], nan_states(views, policy)
    for view in views:
        if view.nan and states[view.rank] is NanState.ONE_OF_SEVERAL:
            one = OneOfSeveralModels(view.nan.step, short_place(view.nan.frames))
            found.append(Finding("nan", [view.rank], [one], where=one.at))
        if nan := view.survived_nan:
            at = short_place(nan.frames)
            went_on = RecoveredFromNan(nan.step, at, is_still_there=bool(nan.parameters))
            fact: Fact = HarmlessNan(at) if nan.is_harmless else went_on
            found.append(Finding("harmless_nan" if nan.is_harmless else "nan", [view.rank], [fact], where=at))
        traced, has_ended = traced_in(view, 0), view.has_finished(policy.max_steps)
        if traced and (has_ended or (not view.nan and view.updates > traced.update + UPDATES_ON_NAN)):
            born = facts.NanOrigin(**vars(traced), rank=view.rank)
            found.append(Finding("nan_traced", [view.rank], [born], where=where_born(born)))
    left = {view.rank: view.nan for view in views if view.nan and view.has_finished(policy.max_steps)}
    non_finite = [(rank, nan) for rank, nan in left.items() if nan.parameters and states[rank] is not NanState.LOST]
    if non_finite:
        rank, nan = min(non_finite, key=lambda pair: _earliest_first(pair[1]))
        ended = EndedWithNan(nan.step, short_place(nan.frames), nan.parameters)
        found.append(Finding("ended_with_nan", [rank], [ended], where=ended.at))
    return found


def _earliest_first(nan: NanEvidence) -> tuple[int, bool]:
    """One rank's bad loss reaches the others as a bad gradient in the same step."""
    return nan.step, not _is_seen_here(nan)


def _is_seen_here(nan: NanEvidence) -> bool:
    return nan.cause in ("loss", "reported") or (bool(nan.losses) and math.isinf(nan.losses[-1]))


def judge_nan(views: Sequence[RankView], policy: Policy) -> Verdict | None:
    lost = lost_ranks(views, policy)
    fatal = next((view.nan for view in views if view.rank in lost), None)
    if fatal is None:
        return None
    seen = {
        view.rank: nan
        for view in views
        if (nan := view.nan) and (view.rank in lost or not (nan.cause == "dropped" or nan.is_harmless))
    }
    first = min(seen.values(), key=_earliest_first)
    ranks = [rank for rank, nan in seen.items() if _earliest_first(nan) == _earliest_first(first)]
    cause = FirstNan(first.cause, first.step, short_place(first.frames or fatal.frames), first.losses, first.update)
    if first.began_non_finite:
        return Verdict.of("nan", ranks, cause, BeganRuined(), where=cause.at)
    if not _is_seen_here(first):
        ranks = [view.rank for view in views]
    elif any(nan.is_read_late for nan in seen.values()) and first.step and len(ranks) == len(views) > 1:
        cause.origin = "late_gradient"
    elif first.cause not in ("loss", "reported"):
        cause.origin = "infinite_loss"
    is_gradient = cause.origin in ("gradient", "late_gradient")
    origin = origin_of(first, [view for view in views if view.rank in ranks], is_gradient=is_gradient)
    if is_gradient and not any(view.joined for view in views):  # without a group, no gradient is shared
        ranks = [rank for rank, nan in seen.items() if nan.step == first.step]
    cause.is_placed = bool(origin.located_on) or len(ranks) == 1 or origin.kind == "divergence"
    verdict = Verdict.of("nan", origin.located_on or ranks, cause, origin, where=where_born(origin) or cause.at)
    non_finite = (first, fatal, *(view.nan for view in views if view.nan))
    if parameters := next((nan.parameters for nan in non_finite if nan.parameters), []):
        verdict.facts.append(NanWeights(parameters))
    verdict.facts += [stop for view in views for stop in view.observed(StoppedBeforeWrite)][:1]
    if is_patience_spent := fatal.streak >= policy.nan_patience:
        verdict.facts.append(NanStreak(policy.nan_patience))
    if not origin.trend_steps:  # skipping would only hide a divergence
        verdict.facts.append(MayGoOnAfterNan(needs_patience=is_patience_spent and not parameters))
    else:
        verdict.facts.append(MayBeATrial())
    return verdict


def count_nan_losses(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    tallies = {view.rank: view.tally for view in views if view.tally}
    ranks = [rank for rank, tally in tallies.items() if tally.nan_losses]
    is_non_finite = any(nan and nan.was_ever_non_finite for view in views for nan in (view.nan, view.survived_nan))
    if not ranks or is_non_finite:
        return []
    fact = NanLosses(
        sum(tally.nan_losses for tally in tallies.values()),
        sum(tally.losses for tally in tallies.values()),
        tallies[ranks[0]].at,
    )
    return [Finding("nan_losses", ranks, [fact], where=fact.at, level="note")]


CHECKS = [Check(find_nan, ("ended_with_nan", "nan_statistics")), Check(count_nan_losses, notes=("nan_losses",))]
