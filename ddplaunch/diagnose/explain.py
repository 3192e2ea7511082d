"""Traces the symptom that ended a job to its cause, once the verdict is final and the ranks' histories are in."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..protocol import facts
from ..protocol.crash_causes import LoadedBeforeTraining
from ..protocol.observations import Fact, RankView
from ..protocol.places import short_place
from ..protocol.verdicts import Verdict
from .caught import blame_caught
from .counts import lone_forward, uneven_evaluation, with_counts
from .divergence import Alignment, CollectiveCall, align, evaluating_too_soon, first_divergence, lagging
from .new_groups import group_left_out
from .skips import backward_frames, skipped_step

_SYMPTOMS = facts.DifferentCollective | facts.UnknownMismatch | facts.LeftEarly | facts.SkippedBackward
_STILL_TRUE = facts.Mismatch | facts.EndedByBackend | facts.WaitsFor
_THREADS_WITHIN = 4  # calls before the mismatch


def needs_histories(verdict: Verdict) -> bool:
    known = (fact.names for fact in verdict.facts if isinstance(fact, facts.KnownErrors))
    return verdict.kind == "desync" or any("models_differ" in names for names in known)


def explain(verdict: Verdict, views: Sequence[RankView]) -> Verdict:
    if not needs_histories(verdict):
        return verdict
    if verdict.kind == "desync" and (resumed := _resumed_alone(verdict, views)):
        return resumed
    if cause := _models_differ(views) or (verdict.kind == "desync" and _cause_of_desync(verdict, views)):
        verdict = _with_cause(verdict, cause)
    return blame_caught(with_counts(verdict, views), views) if verdict.kind == "desync" else verdict


def _with_cause(symptom: Verdict, cause: Verdict) -> Verdict:
    kept: list[Fact] = [fact for fact in symptom.facts if isinstance(fact, _STILL_TRUE)]
    for fact in symptom.facts:
        if isinstance(fact, facts.LeftEarly) and set(fact.ranks) <= set(cause.ranks):
            kept.append(facts.LeftAfterwards(fact.ranks, fact.has_exited))
    victims = [rank for rank in symptom.victims if rank not in cause.ranks]
    traceback = symptom.traceback if symptom.ranks == cause.ranks or symptom.kind == "crash" else ""
    where = cause.where or (symptom.where if traceback else "")
    return replace(
        symptom, ranks=cause.ranks, facts=cause.facts + kept, where=where, victims=victims, traceback=traceback
    )


def _blame(ranks: list[int], fact: Fact, where: str) -> Verdict:
    return Verdict.of("desync", ranks, fact, where=where)


def _resumed_alone(verdict: Verdict, views: Sequence[RankView]) -> Verdict | None:
    """Weights are often loaded on rank 0 alone, for DDP to copy. So it takes an optimizer's state, or whole hosts."""
    loads = {view.rank: seen for view in views for seen in view.observed(LoadedBeforeTraining)}
    others = [view for view in views if view.rank not in loads]
    if not loads or not others or not all(view.backwards for view in others):
        return None
    first, hosts = loads[min(loads)], {view.host for view in views if view.rank in loads}
    has_left = any(isinstance(fact, facts.LeftEarly) and set(fact.ranks) <= loads.keys() for fact in verdict.facts)
    if not (first.has_optimizer or (has_left and hosts.isdisjoint(view.host for view in others))):
        return None
    if any(view.unused or view.caught for view in views if not has_left):  # either is a cause of its own
        return None
    said: list[Fact] = [facts.ResumedAlone(sorted(loads), first.at)]
    said += [
        facts.LeftAfterwards(fact.ranks, fact.has_exited) for fact in verdict.facts if isinstance(fact, facts.LeftEarly)
    ]
    said += [fact for fact in verdict.facts if isinstance(fact, _STILL_TRUE)]
    return replace(verdict, ranks=[view.rank for view in others], facts=said, where=first.at, victims=[], traceback="")


def _cause_of_desync(verdict: Verdict, views: Sequence[RankView]) -> Verdict | None:
    if left_out := group_left_out(views):
        return _blame(*left_out, left_out[1].at)
    if not isinstance(verdict.facts[0], _SYMPTOMS):
        return None
    if unused := {view.rank: view.unused for view in views if view.unused}:
        rank, first = min(unused.items(), key=lambda item: item[1].step)
        at = short_place(backward_frames(next(view for view in views if view.rank == rank)))
        ranks = [rank for rank, unused_here in unused.items() if unused_here.step == first.step]
        return _blame(ranks, facts.NotAveraged(first.step, at, first.names), at)
    if too_soon := evaluating_too_soon(views):
        ranks, call = too_soon
        return skipped_step(views, gone_on=ranks) or _not_averaged(ranks, call)
    if uneven := uneven_evaluation(views):
        return _blame(*uneven, uneven[1].at)
    if isinstance(verdict.facts[0], facts.SkippedBackward) or not (alignment := align(views)):
        return None
    if threads := _threads_share_group(alignment):
        return _blame([rank for track in alignment.tracks for rank in track.ranks], threads, threads.at)
    if skipped := _skip_that_paired(alignment, views):  # on NCCL its host may since have run on into an evaluation
        return skipped
    if lone := lone_forward(alignment, views):
        return _blame(*lone, lone[1].at)
    if late := lagging(alignment):
        return _not_averaged(*late)
    if diverged := first_divergence(alignment, views):
        return _from_divergence(diverged, views)
    has_returned = any(isinstance(fact, facts.LastCall) and fact.call != "exit" for fact in verdict.facts)
    if has_returned and not alignment.is_mismatch:
        missed = max(alignment.tracks, key=lambda track: len(track.calls)).calls[alignment.clash]
        verdict.where = short_place(missed.caller.frames)  # the call that a rank which ran to its end never made
    return None


def _not_averaged(ranks: list[int], left_out: CollectiveCall) -> Verdict:
    at = short_place(left_out.caller.frames)
    return _blame(ranks, facts.NotAveraged(left_out.step - 1, at, []), at)


def _from_divergence(diverged: facts.Diverged, views: Sequence[RankView]) -> Verdict:
    odd, usual = diverged.sides[0], diverged.sides[-1]
    if diverged.how == "left_out" and (odd.by, usual.by) == ("forward", "backward") and not diverged.is_behind:
        # A rank that is still in the same forward pass has left out nothing. Its peers may have skipped a module.
        diverged = replace(diverged, how="undecided", known_by="nothing")
    if diverged.how == "undecided":
        return _blame([rank for side in diverged.sides for rank in side.ranks], diverged, odd.at)
    ranks = [rank for side in diverged.sides[:-1] for rank in side.ranks]
    if diverged.how == "left_out" and usual.by == "backward" and odd.by != "backward":
        involved = [view for view in views if view.rank in (*ranks, usual.ranks[0])]
        not_averaged = facts.NotAveraged(diverged.steps - 1, usual.at, [])
        return skipped_step(involved, suspects=ranks) or _blame(ranks, not_averaged, usual.at)
    return _blame(ranks, diverged, usual.at if diverged.how == "left_out" else odd.at)


def _skip_that_paired(alignment: Alignment, views: Sequence[RankView]) -> Verdict | None:
    """Where forward passes have collectives, a lone one is never harmless, whoever is behind."""
    forward_steps = {call.step for call in alignment.tracks[0].calls if call.caller.by == "forward"}
    suspects = [view.rank for view in views if _has_forwards_in_a_row(view)]
    return skipped_step(views, suspects) if len(forward_steps) > 1 and 0 < len(suspects) < len(views) else None


def _has_forwards_in_a_row(view: RankView) -> bool:
    return any(move.before == move.after and move.after.direction == "forward" for move in view.transitions)


def _threads_share_group(alignment: Alignment) -> facts.ThreadsShareGroup | None:
    start = max(alignment.clash - _THREADS_WITHIN, 0)
    threads = {call.caller.thread for track in alignment.tracks for call in track.calls}
    near = (call.caller for track in alignment.tracks for call in track.calls[start : alignment.clash + 2])
    other = next((caller for caller in near if caller.thread != "main"), None)
    if other is None or "main" not in threads:
        return None
    return facts.ThreadsShareGroup(other.thread == "async_save", short_place(other.frames))


def _models_differ(views: Sequence[RankView]) -> Verdict | None:
    models = {view.rank: view.history.wrapping for view in views if view.history and view.history.wrapping}
    distinct = list({tuple(model.items()): model for model in models.values()}.values())
    names = dict.fromkeys(name for model in distinct for name in model)
    differing = [name for name in names if len({model.get(name) for model in distinct}) > 1]
    if not differing and len(distinct) > 1:  # DDP goes by position
        differing = [next(one for one, other in zip(*distinct[:2], strict=True) if one != other)]
    if not differing:
        return None
    sides: dict[str, list[int]] = defaultdict(list)
    is_reordered = len({model.get(differing[0]) for model in distinct}) == 1
    for rank, model in models.items():
        kind = f"tensor number {list(model).index(differing[0])}" if is_reordered else model.get(differing[0], "")
        sides[kind].append(rank)
    largest, *others = sorted(sides.values(), key=len, reverse=True)
    odd = [rank for side in others for rank in side] + (largest if len(largest) == len(others[0]) else [])
    first = next(view for view in views if view.rank == min(odd))
    where = short_place(first.ending.frames if first.ending else first.frames)
    return _blame(odd, facts.ModelsDiffer(differing[0], dict(sides), len(differing) - 1, where), where)
