"""Whether the ranks train on different data, in a new order each epoch, and validate on all of it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from ...protocol.checks import Check, CheckResult, worst_of
from ...protocol.observations import RankView
from ...protocol.places import place_of
from ...protocol.verdicts import Finding, Policy
from .records import (
    FEWEST_STEPS,
    STEPS,
    EpochStart,
    FirstBatches,
    Hashes,
    NeverReshuffled,
    OwnShare,
    PaddedValidation,
    SameBatches,
    SameRandomInput,
    SameSamples,
    ShardedValidation,
    Sharding,
    SplitDiffers,
    TrainedLoader,
    UnreadShards,
    WholeDataSet,
)

_MOST_PADDING = 0.01
Seen = TypeVar("Seen", FirstBatches, TrainedLoader)


def _whole_groups(views: Sequence[RankView], kind: type[Seen]) -> list[dict[int, Seen]]:
    """Return the data-parallel groups of several ranks in which every rank has sent its record."""
    groups: dict[tuple[str, int], dict[int, Seen]] = defaultdict(dict)
    for view in views:
        if view.updates and view.world == len(views):
            for seen in view.observed(kind):
                groups[seen.key, seen.members[0] if seen.members else -1][view.rank] = seen
    return [group for group in groups.values() if len(group) == len(next(iter(group.values())).members or views) > 1]


def _is_final(loaders: Mapping[int, TrainedLoader], views: Sequence[RankView]) -> bool:
    own = [(loaders[view.rank], view) for view in views if view.rank in loaders]
    return all(loader.until == view.updates and not loader.other_loaders for loader, view in own)


def _note(kind: str, ranks: Iterable[int], fact: Any) -> Finding:
    return Finding(kind, sorted(ranks), [fact], where=fact.at, level="note")


# ---- The same batches


def _by_step(hashes: Sequence[Mapping[int, Hashable]]) -> list[set[Hashable]]:
    steps = set(hashes[0]).intersection(*hashes)
    return [{by_step[step] for by_step in hashes} for step in steps] if len(steps) >= FEWEST_STEPS else []


def _whole(hashes: Sequence[Hashes]) -> list[set[Hashable]]:
    return _by_step([{step: tuple(tensors) for step, tensors in by_step.items()} for by_step in hashes])


def _are_the_same(steps: list[set[Hashable]], varying: float = 0.5) -> bool:
    """Whether the hashes are equal on all ranks, yet vary between steps: a benchmark feeds one batch for ever."""
    return bool(steps) and all(len(step) == 1 for step in steps) and len(set().union(*steps)) > len(steps) * varying


def _share_a_tensor(hashes: Sequence[Hashes]) -> bool:
    count = min((len(tensors) for by_step in hashes for tensors in by_step.values()), default=0)
    columns = ([{step: tensors[at] for step, tensors in by_step.items()} for by_step in hashes] for at in range(count))
    return any(_are_the_same(_by_step(column), varying=0.8) for column in columns)


def _check_first_steps(group: dict[int, FirstBatches], *, has_same_indices: bool) -> CheckResult:
    """Only a whole group counts, since parts of one share batches under tensor and sequence parallelism."""
    seen, first = list(group.values()), next(iter(group.values()))
    inputs = _whole([record.inputs.get(0, {}) for record in seen])
    batches, at = _whole([record.batches for record in seen]), place_of(first.frame)
    if any(record.is_split_inside for record in seen) and any(len(step) < len(seen) for step in inputs):
        return CheckResult("not_checked", "the model may split a batch among the ranks")
    has_loader = _are_the_same(batches)
    has_same_losses = _are_the_same(_by_step([record.losses for record in seen]))
    if _are_the_same(inputs) and ((has_loader and first.has_dropout) or has_same_losses):
        fact = SameBatches(len(inputs), at, has_loader, first.is_random)
        return CheckResult.found(Finding("same_batches", sorted(group), [fact], where=at))
    if has_loader or (has_same_indices and _share_a_tensor([record.batches for record in seen])):
        return CheckResult.found(_note("same_batches", group, SameSamples(at)))
    differ = [sum(len(step) == len(seen) for step in steps) > len(steps) / 2 for steps in (inputs, batches)]
    if not any(differ):
        return CheckResult("not_checked", "the inputs are alike or few", is_actionable=True)
    shared = (model for model in first.inputs if _share_a_tensor([record.inputs.get(model, {}) for record in seen]))
    notes = [_note("same_random_input", group, SameRandomInput(place_of(first.calls.get(model)))) for model in shared]
    return CheckResult("partly", f"batches distinct in {len(inputs or batches)} steps", notes[:1])


def _starts(group: Mapping[int, TrainedLoader]) -> list[list[EpochStart]]:
    """Return the ranks' starts of each epoch that all of them have told of."""
    starts = [loader.starts for loader in group.values()]
    return [[by_epoch[epoch] for by_epoch in starts] for epoch in sorted(set(starts[0]).intersection(*starts))]


def _find_unread_shards(views: Sequence[RankView]) -> list[Finding]:
    """Look at the whole job, since the groups of a job with tensor parallelism read different shards."""
    by_line: dict[tuple[str, str], dict[int, Sharding]] = defaultdict(dict)
    for view in views:
        for seen in view.observed(TrainedLoader):
            if seen.sharding and view.world == len(views):
                by_line[seen.subject, seen.at][view.rank] = seen.sharding
    for (_, at), shardings in by_line.items():
        shapes = {(sharding.replicas, sharding.length, sharding.subset) for sharding in shardings.values()}
        read, shards = sorted({sharding.shard for sharding in shardings.values()}), max(shapes)[0]
        if len(shardings) == len(views) and len(shapes) == 1 and len(read) < min(shards, len(views)):
            return [Finding("same_batches", sorted(shardings), [UnreadShards(read, shards, at)], where=at)]
    return []


def check_batches(views: Sequence[RankView], policy: Policy) -> CheckResult:
    if unread := _find_unread_shards(views):
        return CheckResult.found(*unread)
    loaders, groups = _whole_groups(views, TrainedLoader), _whole_groups(views, FirstBatches)
    if len(views) == 1:
        return CheckResult("not_checked", "one rank")
    if not groups and any(view.forwards for view in views) and max(view.backwards for view in views) <= FEWEST_STEPS:
        return CheckResult("not_checked", "fewer than five steps", is_actionable=True)
    if not groups:
        return CheckResult("not_checked", "no input of a DDP or FSDP2 model was seen on all its ranks")
    starts = [start for group in loaders for start in _starts(group)]
    has_same_indices = any(start[0].indices and len({begun.indices for begun in start}) == 1 for start in starts)
    result = worst_of([_check_first_steps(group, has_same_indices=has_same_indices) for group in groups])
    if result.state != "partly":
        return result
    for group in loaders:
        first, own = next(iter(group.values())), _starts(group)
        alike = [start for start in own if len({(begun.indices, begun.batch) for begun in start}) == 1]
        if len(alike) > 1 and len({start[0].batch for start in alike}) > 1:  # one fixed batch does not count
            return CheckResult.found(_note("same_batches", group, SameSamples(first.at)))
        if not has_same_indices and first.whole_epoch and len({loader.whole_epoch for loader in group.values()}) == 1:
            result.findings.append(_note("whole_data_set", group, WholeDataSet(first.whole_epoch, first.at)))
    are_apart = all(len({begun.indices for begun in start} - {0}) == len(start) for start in starts)
    told = sum(len(view.observed(TrainedLoader)) for view in views)
    are_all_final = told == sum(map(len, loaders)) and all(_is_final(by_rank, views) for by_rank in loaders)
    if (starts and are_apart and are_all_final) or max(view.backwards for view in views) <= STEPS:
        return CheckResult("held", "batches distinct", result.findings)
    return result


# ---- The order, and the split


def _check_order(group: dict[int, TrainedLoader], views: Sequence[RankView]) -> CheckResult:
    """One repeat may be a warm-up, or a look-ahead into the next epoch before `set_epoch`."""
    first, is_final = next(iter(group.values())), _is_final(group, views)
    repeating = [
        rank
        for rank, loader in group.items()
        if loader.repeats > 1 or (is_final and loader.repeats == loader.epochs - 1 > 0)
    ]
    if repeating and first.is_meant_to_shuffle:
        fact = NeverReshuffled(first.at, first.has_set_epoch)
        return CheckResult.found(Finding("never_reshuffled", repeating, [fact], fact.at, fact.at))
    epochs, reshuffled = max(seen.epochs for seen in group.values()), min(seen.reshuffled for seen in group.values())
    if not reshuffled and not first.is_meant_to_shuffle:
        return CheckResult("not_checked", "no shuffling was seen")
    if not reshuffled:
        why = "no second epoch was seen" if epochs == 1 else "its epochs could not be compared"
        return CheckResult("not_checked", why, is_actionable=epochs == 1)
    if is_final and reshuffled == epochs - 1:
        return CheckResult("held", f"reshuffled in {'both' if epochs == 2 else f'all {epochs:,}'} epochs")
    return CheckResult("partly", f"reshuffled in {reshuffled + 1:,} epochs" + (f" of {epochs:,}" if is_final else ""))


def check_reshuffling(views: Sequence[RankView], policy: Policy) -> CheckResult:
    by_line: dict[str, dict[int, TrainedLoader]] = defaultdict(dict)
    for view in views:
        for seen in view.observed(TrainedLoader):
            by_line[seen.subject][view.rank] = seen
    results = [_check_order(group, views) for group in by_line.values()]
    for result in results:
        if len(results) > 1 and result.state == "held":  # one loader's count is not the job's
            result.detail = "reshuffled each epoch"
    return worst_of(results or [CheckResult("not_checked", "no DataLoader was seen to feed two steps")])


def _check_split(group: dict[int, TrainedLoader], views: Sequence[RankView]) -> CheckResult:
    """A DistributedSampler takes its own shard of what it presumes to be one list, the same on all ranks."""
    shardings, at = [loader.sharding for loader in group.values() if loader.sharding], next(iter(group.values())).at
    shapes = {(sharding.replicas, sharding.length) for sharding in shardings}
    if len(shapes) != 1 or not shardings[0].replicas == len({sharding.shard for sharding in shardings}) == len(group):
        return CheckResult("not_checked", "no DistributedSampler of torch's has a shard for each rank")
    is_in_step = len({loader.epochs for loader in group.values()}) == 1
    if is_in_step and len({sharding.subset for sharding in shardings}) > 1:
        fact = SplitDiffers("subset", place_of(shardings[0].split) or at)
    elif any(len({begun.seeds for begun in start}) > 1 for start in _starts(group)):
        fact = SplitDiffers("order", at)
    elif not shardings[0].subset:
        return CheckResult("not_checked", "the data set is not a Subset")
    elif _is_final(group, views):
        return CheckResult("held", "one split")
    else:
        return CheckResult("partly", "one split so far")
    return CheckResult.found(Finding("split_differs", sorted(group), [fact], where=fact.at))


def check_split(views: Sequence[RankView], policy: Policy) -> CheckResult:
    nothing = CheckResult("not_checked", "no DataLoader was seen on all ranks" if len(views) > 1 else "one rank")
    return worst_of([_check_split(group, views) for group in _whole_groups(views, TrainedLoader)] or [nothing])


def find_in_validation(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    if not (views[0].has_optimizer and views[0].updates):
        return []
    ranks, found = [view.rank for view in views], []
    for seen in views[0].observed(ShardedValidation):
        if seen.is_unjoined:
            found.append(_note("own_share", ranks, OwnShare(seen.at)))
        elif seen.padding > _MOST_PADDING * seen.length:
            found.append(_note("padded_validation", ranks, PaddedValidation(seen.padding, seen.length, seen.at)))
    return found


CHECKS = [
    Check(
        examine=check_batches,
        mistakes=("same_batches",),
        notes=("same_random_input", "whole_data_set"),
        topic="batches",
        held_text="batches distinct",
    ),
    Check(
        examine=check_reshuffling, mistakes=("never_reshuffled",), topic="the order", held_text="reshuffled each epoch"
    ),
    Check(examine=check_split, mistakes=("split_differs",), topic="the split", held_text="one split"),
    Check(find_in_validation, notes=("own_share", "padded_validation")),
]
