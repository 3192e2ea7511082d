"""Picks the one origin of a NaN from what the ranks have found."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from ...protocol import facts
from ...protocol.nan_origin import Origin
from ...protocol.observations import NanEvidence, RankView
from ...protocol.places import place_of
from ...protocol.probe import NanTraced

_BASELINE, _SHOWN = 10, 6
_LONG_RISE, _SLOW_GROWTH, _FAST_GROWTH = 12, 3, 1000
_MODEST = 1e4
_STRENGTH = ("sample", "forward", "backward", "weights", "unknown")


def growth(losses: Sequence[float]) -> int:
    """Return for how many steps the loss has been rising far above its earlier level, or 0."""
    for length in range(len(losses) - 1, 2, -1):
        before, rise, third = losses[:-length][-_BASELINE:], losses[-length:], max(length // 3, 1)
        level = median(before)
        factor = _SLOW_GROWTH if length >= _LONG_RISE else _FAST_GROWTH
        is_above = level > 0 and min(rise) > 1.2 * level and median(rise[-3:]) > factor * max(before)
        if is_above and median(rise[-third:]) > 2 * median(rise[:third]):  # a jump to another level does not count
            return length
    return 0


def traced_in(view: RankView, since_update: int, *, overflows_count: bool = False) -> Origin | None:
    seen = (trace for trace in view.observed(NanTraced) if overflows_count or not trace.may_be_overflow)
    return next((trace.origin for trace in seen if trace.origin.update >= since_update), None)


def origin_of(first: NanEvidence, views: Sequence[RankView], *, is_gradient: bool) -> facts.NanOrigin:
    """`views` are those of the ranks that may be the source."""
    update = first.step if first.update is None else first.update
    candidates = []
    for view in views:
        traced = traced_in(view, update, overflows_count=first.cause == "dropped")
        own = view.nan.origin if view.nan else None
        if traced and traced.kind == "backward" and first.cause == "loss" and not is_gradient:
            traced = None  # it is a result of the NaN loss, whose own birth the tracer has missed
        if origin := traced or (own if own and (own.sample or not is_gradient) else None):
            candidates.append((view.rank, origin))

    def weakness(candidate: tuple[int, Origin]) -> tuple[bool, int, int]:
        return not candidate[1].is_located, _STRENGTH.index(candidate[1].kind), candidate[1].step

    late = int(is_gradient and first.cause == "loss")
    nothing = Origin("backward" if is_gradient else "unknown", first.step - late, max(update - late, 0))
    rank, origin = min(candidates, key=weakness, default=(None, nothing))
    located = [rank for rank, found in candidates if found.is_located and found.step == origin.step]
    if origin is nothing and is_gradient:
        origin.parameter = first.last_non_finite
    rate = first.learning_rate if math.isfinite(first.learning_rate) else 0.0
    placed = facts.NanOrigin(**vars(origin), rank=rank, located_on=located, learning_rate=rate)
    return with_trend(placed, first.trend)


def with_trend(origin: facts.NanOrigin, losses: Sequence[float]) -> facts.NanOrigin:
    """Once the loss has run away, the operation that overflows first is of no interest. Any other still is."""
    if origin.kind == "sample" or not (length := growth(losses)):
        return origin
    rise = list(losses[-length - 1 :])
    trend = [rise[round(at * length / (_SHOWN - 1))] for at in range(_SHOWN)] if length >= _SHOWN else rise
    origin, culprit = replace(origin, trend=trend, trend_steps=length), origin.infinity or origin.operation
    is_modest = culprit and all(-_MODEST < operand.low <= operand.high < _MODEST for operand in culprit.inputs)
    if culprit and is_modest and not culprit.was_given_it and (culprit.is_risky or origin.is_traced):
        return origin
    return replace(origin, kind="divergence", located_on=[])


def where_born(origin: Origin) -> str:
    """Return the line where a traced NaN was born, or "". In a backward pass, that is where its infinity was made."""
    operation = origin.infinity if origin.kind == "backward" and origin.infinity else origin.operation
    return place_of(operation.frame) if operation and origin.kind != "divergence" else ""
