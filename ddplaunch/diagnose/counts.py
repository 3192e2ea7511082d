"""Deadlocks by their counts: of batches, of calls from one line, and of forward passes without gradients."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..protocol import facts
from ..protocol.history import Caller, Epoch
from ..protocol.observations import Fact, RankView
from ..protocol.places import short_place
from ..protocol.verdicts import Verdict
from .divergence import Alignment, Track, align, comes_first, first_out_of_step

_STEPS_TO_SHOW = 4  # steps for which calls that are out of step may go on fitting
_SAY_TOO_LITTLE = (
    facts.Diverged
    | facts.DifferentCollective
    | facts.UnknownMismatch
    | facts.LeftEarly
    | facts.NotAveraged
    | facts.LoneForward
)


def lone_forward(alignment: Alignment, views: Sequence[RankView]) -> tuple[list[int], facts.LoneForward] | None:
    """Find ranks that made more forward passes without gradients, and part from the others in such a pass."""
    counts = {view.rank: view.history.forwards_without_grad for view in views if view.history}
    at, fewest = first_out_of_step(alignment), min(counts.values())
    tracks = [track for track in alignment.tracks if at < len(track.calls)]
    own = [track for track in tracks if track.calls[at].caller.by == "forward" and counts[track.ranks[0]] > fewest]
    held_up = (track for track in tracks if track.calls[at].caller.by == "script")
    if not own or any(comes_first(track, own[0], at) for track in held_up):  # that rank might run the model later
        return None
    ranks = sorted(rank for track in own for rank in track.ranks)
    return ranks, _as_fact(own[0].calls[at].caller, ranks[0], counts)


def _as_fact(caller: Caller, rank: int, counts: dict[int, int]) -> facts.LoneForward:
    other = min(counts, key=counts.__getitem__)
    at, is_sharded = short_place(caller.frames), "gather" in caller.name
    return facts.LoneForward(at, is_sharded, caller.name, counts[rank], other, counts[other])


def uneven_evaluation(views: Sequence[RankView]) -> tuple[list[int], facts.LoneForward] | None:
    """Each pass of an evaluation has made a collective, and a rank has gone back to training after fewer of them.

    The extra ones may have paired with that training's, so that the histories part only there.
    """
    counts = {view.rank: view.history.forwards_without_grad for view in views if view.history}
    if len(set(counts.values())) < 2:
        return None
    short = min((view for view in views if view.rank in counts), key=lambda view: counts[view.rank])
    training = {short_place(transition.frames) for view in views for transition in view.transitions}
    if not training:
        return None
    for history in (view.history for view in views if view.history):
        calls = Counter(call for group in history.groups for call in zip(group.calls, group.steps, strict=True))
        for (number, step), times in calls.items():
            caller, since = history.callers[number], short.backwards + short.last_was_forward - step
            is_evaluation = caller.by == "forward" and short_place(caller.frames) not in training and times > 1
            if is_evaluation and 0 < since <= _STEPS_TO_SHOW:
                ranks = sorted(rank for rank, passes in counts.items() if passes > counts[short.rank])
                return ranks, _as_fact(caller, ranks[0], counts)
    return None


def _same_epochs(views: Sequence[RankView]) -> list[dict[int, Epoch]]:
    """Return each rank's record of the epochs in which ranks have communicated, the latest first."""
    epochs: dict[tuple[str, int], dict[int, Epoch]] = defaultdict(dict)
    for view in views:
        if view.history:
            for epoch in reversed(view.history.epochs):
                epochs[epoch.at, epoch.number][view.rank] = epoch
    return [same for (at, _), same in epochs.items() if at and any(own.has_collectives for own in same.values())]


def _ran_out(same: dict[int, Epoch]) -> Fact | None:
    other = max(same, key=lambda rank: same[rank].batches)
    long, fewest = same[other], min((epoch.batches for epoch in same.values() if epoch.is_exhausted), default=None)
    if fewest is None or fewest == long.batches:
        return None
    ranks = [rank for rank, epoch in same.items() if epoch.is_exhausted and epoch.batches == fewest]
    length = long.batches if long.is_exhausted else long.length
    return facts.RanOutOfBatches(ranks, fewest, long.at, other, length or long.batches, bool(length), long.passes > 0)


def _left_out_batches(same: dict[int, Epoch]) -> Fact | None:
    rank, other = (pick(same, key=lambda member: same[member].passes) for pick in (min, max))
    short, long = same[rank], same[other]
    has_skipped = short.is_exhausted and short.batches == long.batches
    has_left = short.is_abandoned and not long.is_abandoned
    if short.passes < long.passes and (has_skipped or has_left):
        return facts.LeftOutBatches(rank, short.batches, short.passes, short.at, other, long.passes, has_left)
    return None


def _called_more_often(alignment: Alignment) -> Fact | None:
    """Find a line that some ranks called more often in one step. Counts need a history that covers that step."""
    at = first_out_of_step(alignment)

    def times(track: Track, site: object, step: int) -> int:
        return sum((call.site, call.step) == (site, step) for call in track.calls)

    for more in (track for track in alignment.tracks if at < len(track.calls)):
        call = more.calls[at]
        fewer = min(alignment.tracks, key=lambda track: times(track, call.site, call.step))
        many, few = times(more, call.site, call.step), times(fewer, call.site, call.step)
        if call.caller.by == "script" and 0 < few < many:
            is_whole = more.calls[0].step < call.step or alignment.first_seq <= 1
            place = short_place(call.caller.frames)
            return facts.CalledMoreOften(place, more.ranks, many if is_whole else None, fewer.ranks, few)
    return None


def _given_tensors(views: Sequence[RankView], aborted: Sequence[int]) -> Fact | None:
    """The recorder of a rank that gloo has aborted is lost, but its page has what it last gave a collective."""
    histories = {view.rank: view.history for view in views if view.history and view.history.callers}
    own = [histories[rank] for rank in aborted if rank in histories]
    if not own or own[0].groups or own[0].callers[0].by != "script" or not own[0].exchanges:
        return None
    sides: dict[str, list[int]] = defaultdict(list)
    for rank, history in histories.items():
        if history.exchanges == own[0].exchanges:
            sides[history.tensor.strip()].append(rank)
    return facts.GivenTensors(dict(sides)) if len(sides) > 1 else None


def with_counts(verdict: Verdict, views: Sequence[RankView]) -> Verdict:
    if not isinstance(verdict.facts[0], _SAY_TOO_LITTLE):
        return verdict
    alignment = align(views)
    aborted = [rank for fact in verdict.facts if isinstance(fact, facts.EndedByBackend) for rank in fact.ranks]
    by_batches = (count(same) for same in _same_epochs(views) for count in (_ran_out, _left_out_batches))
    counted = (
        next(filter(None, by_batches), None)
        or (alignment and _called_more_often(alignment))
        or _given_tensors(views, aborted)
    )
    is_uneven_evaluation = isinstance(counted, facts.RanOutOfBatches) and not counted.is_training
    if isinstance(verdict.facts[0], facts.LoneForward) and not is_uneven_evaluation:
        return verdict  # the other counts are results of the lone forward pass
    return replace(verdict, facts=[verdict.facts[0], counted, *verdict.facts[1:]]) if counted else verdict
