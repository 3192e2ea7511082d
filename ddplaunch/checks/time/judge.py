"""Findings on where the time goes. Each needs a cost that comes back step after step, so one long pause draws none."""

from collections.abc import Mapping, Sequence
from statistics import median

from ...protocol.checks import Check
from ...protocol.observations import RankView
from ...protocol.places import place_of
from ...protocol.time_split import HotLine, TimeSplit, Use, mean_of
from ...protocol.verdicts import Finding, Policy
from .records import HotLines, MemoryGrowth, SlowAveraging, SlowData, SlowLine, SlowRank
from .timeline import Timeline

_LEAST_SHARE, _LEAST_SECONDS, _LEAST_STEPS = 0.3, 10.0, 5
_SOME_SHARE = 0.05
_OUTSIDE_THE_MODEL: tuple[Use, ...] = ("saving", "other")
_OWN_USES: tuple[Use, ...] = ("compute", "data", *_OUTSIDE_THE_MODEL)


def _line(view: RankView, use: Use) -> HotLine | None:
    lines = (line for seen in view.observed(HotLines) for line in seen.lines)
    return next((line for line in lines if line.use == use and line.steps >= _LEAST_STEPS), None)


def _workers(view: RankView) -> int | None:
    return next((seen.workers for seen in view.observed(HotLines)), None)


def _idle(split: TimeSplit) -> float:
    return 1 - split.share("compute") - split.share("averaging")


def _costs(waits: Mapping[int, float]) -> dict[int, float]:
    """Return by how much each rank waits less than the others usually do."""
    usual = median(sorted(waits.values())[1:])
    return {rank: usual - wait for rank, wait in waits.items()}


def _slow_rank(timed: Sequence[tuple[RankView, TimeSplit]]) -> Finding | None:
    """Under FSDP a GPU waits inside its passes, where that cannot be told from compute. Then the idle GPU tells."""
    by_waiting = _costs({view.rank: split.share("averaging") for view, split in timed})
    by_idling = _costs({view.rank: -_idle(split) for view, split in timed})
    costs = {rank: max(cost, by_idling[rank]) for rank, cost in by_waiting.items()}
    slow = sorted((pair for pair in timed if costs[pair[0].rank] > _LEAST_SHARE), key=lambda pair: -costs[pair[0].rank])
    if not 0 < len(slow) < len(timed):
        return None
    (view, split), others = slow[0], [split for view, split in timed if costs[view.rank] <= _LEAST_SHARE]
    use = max(_OWN_USES, key=lambda use: split.share(use) - median(other.share(use) for other in others))
    if not (line := _line(view, use)):
        return None
    fact = SlowRank(round(costs[view.rank], 3), use, round(split.share(use), 3), line.frame, _workers(view))
    return Finding("slow_rank", sorted(view.rank for view, _ in slow), [fact], where=place_of(line.frame))


def _share_of_data(timed: Sequence[tuple[RankView, TimeSplit]]) -> float:
    """The share is worked out as for the last screen's line on time, so that the two agree."""
    together = mean_of([split for _, split in timed])
    return together.shares["data"] if together else 0.0


def _slow_data_on_all(timed: Sequence[tuple[RankView, TimeSplit]]) -> Finding | None:
    """A disk that is slow now here and now there shows as ranks that wait for each other."""
    lines, own = [_line(view, "data") for view, _ in timed], [split.share("data") for _, split in timed]
    if len(timed) < 2 or not all(lines) or min(own) < max(_SOME_SHARE, max(own) / 3):
        return None
    waits = [split.share("averaging") for _, split in timed]
    share = median(mine + min(wait, sum(own) - mine) for mine, wait in zip(own, waits, strict=True))
    if share <= _LEAST_SHARE or median(waits) > 1.5 * sum(own) or lines[0] is None:
        return None
    fact = SlowData(
        _share_of_data(timed), lines[0].frame, _workers(timed[0][0]), holds_peers_up=median(waits) > _SOME_SHARE
    )
    return Finding("slow_data", [view.rank for view, _ in timed], [fact], where=place_of(fact.frame))


def find_slowness(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    timed = [(view, view.time) for view in views if view.time]
    if not timed or min(split.total for _, split in timed) < _LEAST_SECONDS:
        return []
    if policy.is_on_cpu:  # times on the CPU say nothing of those on GPUs
        return []
    together = [pair for pair in timed if pair[0].joined and pair[0].forwards]
    on_all = _slow_data_on_all(together)
    straggler = _slow_rank(together) if len(together) > 1 else None
    if on_all and straggler and straggler.where == on_all.where:
        straggler = None
    found = list(filter(None, [straggler, on_all]))
    rest = [(view, split) for view, split in timed if not (straggler and view.rank in straggler.ranks)]

    starved = [(view, split) for view, split in rest if _line(view, "data") and split.share("data") > _LEAST_SHARE]
    if starved and not on_all and (line := _line(starved[0][0], "data")):
        fact = SlowData(_share_of_data(starved), line.frame, _workers(starved[0][0]), len(starved) == len(timed))
        found.append(Finding("slow_data", [view.rank for view, _ in starved], [fact], where=place_of(line.frame)))

    own = [
        (view, line)
        for view, _ in rest
        for use in _OUTSIDE_THE_MODEL
        if (line := _line(view, use)) and line.share > _LEAST_SHARE
    ]
    if own:
        line = max((line for _, line in own), key=lambda line: line.share)
        ranks = [view.rank for view, hot in own if hot.frame == line.frame]
        fact_of_line = SlowLine(line.share, line.frame, line.use == "saving")
        found.append(Finding("slow_line", ranks, [fact_of_line], where=place_of(line.frame)))

    # What even the last rank to arrive spends on averaging is not spent waiting for a peer.
    view, split = min(timed, key=lambda pair: pair[1].share("averaging"))
    is_whole = len(timed) == len(views) > 1 and not on_all
    if is_whole and split.share("averaging") > _LEAST_SHARE and (line := _line(view, "averaging")):
        is_ddp = any(seen.has_wrapper for seen in view.observed(HotLines))
        averages_every_pass = is_ddp and view.forwards > 0.9 * view.backwards
        passes = round(view.backwards / view.updates) if view.updates and averages_every_pass else 1
        averaging = SlowAveraging(round(split.share("averaging"), 3), line.frame, passes)
        found.append(Finding("slow_averaging", [peer.rank for peer in views], [averaging], where=place_of(line.frame)))
    return found


def find_memory_growth(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    growing = [(view.rank, seen) for view in views for seen in view.observed(MemoryGrowth) if seen.rate]
    found = []
    for subject in dict.fromkeys(seen.subject for _, seen in growing):
        same = [(rank, seen) for rank, seen in growing if seen.subject == subject]
        soonest = min((seen for _, seen in same), key=lambda seen: seen.seconds_left)
        found.append(Finding("memory_growth", [rank for rank, _ in same], [soonest], subject))
    return found


def straggler(wait_shares: Mapping[int, float]) -> tuple[int, float] | None:
    """Return, for `top`, the rank that others have lately waited for, and the share of their time that it costs."""
    if len(wait_shares) < 2:
        return None
    costs = _costs(wait_shares)
    slowest = max(costs, key=costs.__getitem__)
    return (slowest, costs[slowest]) if costs[slowest] > _LEAST_SHARE else None


CHECKS = [
    Check(find_slowness, wastes=("slow_rank", "slow_data", "slow_line", "slow_averaging"), fold=Timeline),
    Check(find_memory_growth, wastes=("memory_growth",)),
]
