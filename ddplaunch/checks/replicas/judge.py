"""Whether the weights that DDP should keep equal are. Values prove it, and only then does structure say why."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

from ...protocol.checks import Check, CheckResult, worst_of
from ...protocol.observations import RankView
from ...protocol.places import place_of
from ...protocol.verdicts import Finding, Policy
from ...words import count
from .records import (
    DifferAtTheEnd,
    Learning,
    NeverAveraged,
    NotLearning,
    Replica,
    ReplicaCause,
    ReplicasDiffer,
    TrainedOutsideDdp,
    Unwrapped,
    WeightSample,
    ZeroLearningRate,
)

_SHARE_OF_MOVEMENT = 0.01
_OUTSIDE_PRECISION = 0.004
_FEWEST_UPDATES_AT_ZERO = 10
# How many updates to wait for each cause. Until its first averaging, local SGD by hand looks just like these.
_PATIENCE: dict[ReplicaCause, int] = {"past_wrapper": 128, "unknown": 128, "never_synced": 1024}

Row = dict[int, WeightSample]  # by rank


def check_replicas(views: Sequence[RankView], policy: Policy) -> CheckResult:
    models: dict[tuple[str, int], dict[int, Replica]] = defaultdict(dict)
    for view in views:
        if view.world == len(views):  # any other rank is in a job of its own
            for seen in view.observed(Replica):
                models[seen.subject, seen.members[0] if seen.members else -1][view.rank] = seen
    if len(views) == 1:
        return CheckResult("not_checked", "one rank")
    if not models:
        return _check_unwrapped(views, policy)
    results = [_check_model(replicas, views, policy) for replicas in models.values()]
    wrapped = max(replica.wrapped for replicas in models.values() for replica in replicas.values())
    if wrapped > len({subject for subject, _ in models}):
        results.append(CheckResult("not_checked", "too many models"))
    return worst_of(results)


def _check_model(replicas: dict[int, Replica], views: Sequence[RankView], policy: Policy) -> CheckResult:
    first, own_views = next(iter(replicas.values())), [view for view in views if view.rank in replicas]
    if why_not := next((replica.why_not for replica in replicas.values() if replica.why_not), ""):
        return CheckResult("not_checked", f"DDP is under {why_not}")
    rows = _rows(replicas) if len(replicas) == len(first.members or views) > 1 else []
    if not rows or not _any(rows[-1]).update:
        return CheckResult("not_checked", "no update was sampled on all ranks", is_actionable=not first.updates)
    differing = [_differs(row, rows) for row in rows]
    if any(differing) and any(replica.moves_weights for replica in replicas.values()):
        return CheckResult("not_checked", "the script exchanges weights itself")
    is_over = all(view.has_finished(policy.max_steps) for view in own_views)
    if fact := _proof(replicas, rows, differing, is_over=is_over):
        return CheckResult.found(Finding("replicas_differ", sorted(replicas), [fact], first.subject, fact.at))
    if _differs_outside(rows):
        note = TrainedOutsideDdp(place_of(first.optimizer))
        finding = Finding("outside_ddp", sorted(replicas), [note], where=note.at, level="note")
        return CheckResult("partly", "replicas identical inside DDP", [finding])
    return _how_far(replicas, rows, own_views)


def _check_unwrapped(views: Sequence[RankView], policy: Policy) -> CheckResult:
    """Without a wrapper, weights that differ may well be meant to: as shards, as stages, or as trials."""
    records = {view.rank: seen for view in views for seen in view.observed(Unwrapped) if view.world == len(views)}
    rows = _rows(records) if len(records) == len(views) else []
    if len(rows) < 3:
        return CheckResult("not_checked", "no model was sampled on all ranks")
    last = _any(rows[-1])
    total = max(last.update, *(view.updates for view in views))
    if _is_equal(rows[-1]):
        if last.update < total or not last.is_whole:
            return CheckResult("partly", f"replicas identical at update {last.update:,} of {total:,}")
        if all(_is_equal(row) for row in rows if _any(row).update):
            return CheckResult("held", "replicas identical")
        return CheckResult("partly", "replicas identical at the end")
    if why_not := _why_unwrapped_may_differ(list(records.values()), rows):
        return CheckResult("not_checked", why_not)
    is_over = not policy.max_steps and all(view.has_finished() for view in views)
    is_certain = _is_meant_as_one_model(list(records.values()), rows, is_over=is_over)
    fact = NeverAveraged(last.update, place_of(records[views[0].rank].optimizer), is_certain)
    level: Literal["warning", "note"] = "warning" if is_certain else "note"
    return CheckResult.found(Finding("replicas_differ", sorted(records), [fact], where=fact.at, level=level))


def _why_unwrapped_may_differ(records: list[Unwrapped], rows: list[Row]) -> str:
    if any(record.may_move_weights or record.steps_with_exchange > record.steps_sampled / 2 for record in records):
        return "the script exchanges tensors or changes weights itself"
    if len({record.settings for record in records}) > 1:
        return "each rank's optimizer has its own settings"
    if not all(_differs(row, rows) for row in rows[-2:]) or any(_is_equal(row) for row in rows if _any(row).update > 4):
        return "no sample was conclusive"
    if len({record.first_save for record in records} - {0}) == len(records):
        return "each rank saves its own files"
    if records[0].first_batch and len({record.first_batch for record in records}) == 1:
        return "the ranks begin with the same batch"
    return ""


def _is_meant_as_one_model(records: list[Unwrapped], rows: list[Row], *, is_over: bool) -> bool:
    """Whether the ranks share one data set out, and show that they mean to train one model.

    Either one rank's weights are saved for all, or the ranks begin equal and trade their shares with each epoch.
    """
    if len({record.shard for record in records} - {None}) < len(records):
        return False
    savers = [record for record in records if record.first_save]
    if len(savers) == 1 and savers[0].has_taken_state:
        return is_over or _any(rows[-1]).update >= _PATIENCE["never_synced"]
    return is_over and _is_equal(rows[0]) and all(record.is_reshuffled for record in records)


def _proof(
    replicas: dict[int, Replica], rows: list[Row], differing: list[bool], *, is_over: bool
) -> ReplicasDiffer | None:
    """Proof is two differing samples in a row, of all or the same tensors; or the last, with a cause in training."""
    # Without an averaging, sums that are close but not equal have met by chance, and prove nothing either way.
    kept = [at for at, row in enumerate(rows) if differing[at] or _any(row).is_averaged or _is_equal(row)]
    rows, differing = [rows[at] for at in kept], [differing[at] for at in kept]
    recovers = any(
        before and not after and _any(row).is_whole
        for before, after, row in zip(differing, differing[1:], rows[1:], strict=False)
    )
    telling = [
        (row, differs) for row, differs in zip(rows, differing, strict=True) if _any(row).is_averaged or not recovers
    ]
    last_equal = max(
        (at for at, (row, differs) in enumerate(telling) if not differs and _any(row).is_whole), default=-1
    )
    since = [row for row, differs in telling[last_equal + 1 :] if differs]
    in_training = [row for row in since if not _is_late(row)]
    if not since or (len(in_training) < 2 and not is_over):
        return None
    fact = _explain(replicas, [*(row for row, _ in telling[: last_equal + 1]), *since])
    if not in_training:  # the script may have loaded its best weights on one rank, or swapped an average in
        return None if fact.cause in ("loaded", "unknown") else fact
    is_repeated = len(since) > 1 or fact.cause != "unknown"
    return fact if is_repeated and (is_over or _any(since[-1]).update >= _PATIENCE.get(fact.cause, 0)) else None


def _how_far(replicas: dict[int, Replica], rows: list[Row], views: Sequence[RankView]) -> CheckResult:
    first, last = next(iter(replicas.values())), rows[-1]
    equal = [row for row in rows if _is_equal(row)]
    equal_at = _any(equal[-1]).update if equal else 0
    is_final = all(replicas[view.rank].until in (None, view.updates) for view in views)
    total = first.updates if is_final else max(view.updates for view in views)
    notes = []
    if _is_late(last) and _differs(last, rows) and equal_at < total:
        notes.append(Finding("differ_at_the_end", sorted(replicas), [DifferAtTheEnd(equal_at)], level="note"))
    if not equal_at:
        return CheckResult("not_checked", "no sample was conclusive", notes)
    if not (is_final and equal_at == total and _any(equal[-1]).is_whole):
        return CheckResult("partly", f"replicas identical at update {equal_at:,} of {total:,}", notes)
    if any(_any(row).is_averaged and not _is_late(row) and not _is_equal(row) for row in rows):
        return CheckResult("partly", "replicas identical at the end")
    if skipped := max(replica.skipped for replica in replicas.values()):
        return CheckResult("partly", f"replicas identical but for {count(skipped, 'skipped tensor')}")
    return CheckResult("held", "replicas identical")


def _any(row: Row) -> WeightSample:
    return next(iter(row.values()))


def _is_late(row: Row) -> bool:
    return any(sample.is_late for sample in row.values())


def _rows(replicas: Mapping[int, Replica | Unwrapped]) -> list[Row]:
    """Return the samples that all ranks have taken, oldest first."""
    rows: dict[tuple[int, int], Row] = defaultdict(dict)
    for rank, replica in replicas.items():
        for sample in replica.samples:
            rows[sample.update, sample.layout][rank] = sample
    whole = (row for row in rows.values() if len(row) == len(replicas))
    return sorted(whole, key=lambda row: (_any(row).update, _any(row).is_whole))


def _exceeds(row: Row, limits: Sequence[float]) -> bool:
    one = _any(row)
    others = (other.sums for other in row.values() if other.sums != one.sums)
    return any(abs(a - b) > limit for sums in others for a, b, limit in zip(one.sums, sums, limits, strict=True))


def _is_equal(row: Row) -> bool:
    is_finite = all(math.isfinite(total) for sample in row.values() for total in sample.sums)
    return is_finite and not _exceeds(row, _any(row).rounding)


def _differs(row: Row, rows: list[Row]) -> bool:
    """Whether the ranks differ by more than rounding, and by a noticeable part of how far the weights have come."""
    one = _any(row)
    starts = next(_any(sampled).sums for sampled in rows if _any(sampled).layout == one.layout)
    movements = (_SHARE_OF_MOVEMENT * abs(total - start) for total, start in zip(one.sums, starts, strict=True))
    return _exceeds(row, list(map(max, one.rounding, movements)))


def _differs_outside(rows: list[Row]) -> bool:
    """Whether parameters outside DDP differ. They must also change, since an optimizer may hold some in vain."""
    sampled = [row for row in rows if _any(row).outside]
    if not sampled or _any(sampled[0]).outside == _any(sampled[-1]).outside:
        return False
    one, *others = (sample.outside for sample in sampled[-1].values())
    pairs = (zip(one[::2], other[::2], one[1::2], strict=True) for other in others if len(other) == len(one))
    return any(abs(a - b) > _OUTSIDE_PRECISION * norm for triples in pairs for a, b, norm in triples)


def _explain(replicas: dict[int, Replica], rows: list[Row]) -> ReplicasDiffer:
    since = max((at + 1 for at, row in enumerate(rows) if not _differs(row, rows)), default=0)
    before, latest = rows[max(since - 1, 0)], rows[-1]
    fact = ReplicasDiffer("unknown", _any(rows[since]).update, place_of(next(iter(replicas.values())).backward), [], {})
    updates = _any(latest).update - _any(before).update
    bypassed = max(latest[rank].bypassed - before[rank].bypassed for rank in replicas)
    unsynced = max(latest[rank].unsynced - before[rank].unsynced for rank in replicas)
    rates = next((row for row in rows[since:] if len({tuple(taken.rates) for taken in row.values()}) > 1), {})
    most_loads = max(sample.loads for sample in latest.values())
    loaders = [rank for rank, sample in latest.items() if sample.loads == most_loads]
    if len(loaders) < len(replicas):
        fact.cause, fact.at, fact.sides = "loaded", place_of(replicas[loaders[0]].loaded_at), {"loaded": loaders}
    elif rates:
        fact.cause = "learning_rate"
        for rank, sample in rates.items():
            fact.sides.setdefault(", ".join(f"{rate:g}" for rate in sample.rates), []).append(rank)
    elif strays := next((replica.strays for replica in replicas.values() if replica.strays), []):
        fact.cause, fact.parameters = "unknown_to_ddp", strays
    elif unsynced:
        fact.cause = "never_synced" if unsynced >= updates - 1 else "no_sync"
    elif bypassed >= updates - 1 > 0:  # fewer may be another model's updates
        fact.cause = "past_wrapper"
    return fact


def check_learning(views: Sequence[RankView], policy: Policy) -> CheckResult:
    told = {view.rank: seen for view in views for seen in view.observed(Learning)}
    if first := next(iter(told.values()), None):
        fact = NotLearning(first.unheld, place_of(first.optimizer))
        level: Literal["warning", "note"] = "warning" if first.is_certain else "note"
        return CheckResult.found(Finding("not_learning", list(told), [fact], where=fact.at, level=level))
    models = [seen for seen in views[0].observed(Replica) if seen.updates and seen.samples]
    if not models:
        return CheckResult("not_checked", "no DDP model")
    return worst_of([_check_movement(seen, views[0]) for seen in models])


def _check_movement(replica: Replica, view: RankView) -> CheckResult:
    total = replica.updates if replica.until in (None, view.updates) else view.updates
    since, notes = replica.zero_rate_since, []
    if since is not None and replica.samples[-1].update - since >= max(total / 2, _FEWEST_UPDATES_AT_ZERO):
        fact = ZeroLearningRate(since, total, place_of(replica.optimizer))
        notes.append(Finding("zero_learning_rate", [view.rank], [fact], where=fact.at, level="note"))
    pairs = itertools.combinations(replica.samples, 2)
    moved = [one.update for one, later in pairs if one.layout == later.layout and one.sums != later.sums]
    if not moved:
        return CheckResult("not_checked", "no change was seen", notes, is_actionable=True)
    if notes or max(moved) < total // 4:
        return CheckResult("partly", "weights changing at first", notes)
    return CheckResult("held", "weights changing")


CHECKS = [
    Check(
        examine=check_replicas,
        mistakes=("replicas_differ",),
        notes=("outside_ddp", "differ_at_the_end"),
        topic="replicas",
        held_text="replicas identical",
    ),
    Check(
        examine=check_learning,
        mistakes=("not_learning",),
        notes=("zero_learning_rate",),
        topic="learning",
        held_text="weights changing",
    ),
]
