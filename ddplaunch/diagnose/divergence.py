"""Where the ranks' histories of collectives first part, and whose doing that is.

A mismatch is only where it showed. An extra barrier pairs with the next one, and the ranks go on out of step for as
long as their calls happen to fit. Calls from different lines are no fault by themselves, as under `if rank == 0`.
"""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ..protocol.facts import Called, Diverged
from ..protocol.history import Caller
from ..protocol.observations import RankView
from ..protocol.places import short_place
from .skips import backward_frames
from .waits import signature

_LONGEST_DETOUR = 64  # counted in calls
_MOST_SIDES = 8


class CollectiveCall(NamedTuple):
    caller: Caller
    step: int  # backward passes begun
    signature: tuple[str, int | None]  # what must be equal on all members
    site: tuple[object, ...]  # where it was called; with the size, if that tells DDP's buckets or FSDP's modules apart


@dataclass
class Track:
    """The calls of ranks that have made the same ones, from a number that all members' histories have."""

    ranks: list[int]
    calls: list[CollectiveCall]


@dataclass
class Alignment:
    first_seq: int
    tracks: list[Track]
    clash: int  # the first position where the calls do not fit, or else where one track ends
    is_mismatch: bool


def _call(caller: Caller, step: int, backend: str) -> CollectiveCall:
    lines = tuple((os.path.basename(frame.file), frame.line) for frame in caller.frames if frame.user)
    fits = signature(backend, caller.name, caller.size)
    site = (caller.by, lines) if caller.by == "script" else (caller.by, lines, caller.name, caller.size)
    return CollectiveCall(caller, step, fits, site)


def align(views: Sequence[RankView]) -> Alignment | None:
    """Line up the ranks' histories in the process group where the trouble began."""
    by_group: dict[object, dict[int, tuple[int, list[CollectiveCall]]]] = defaultdict(dict)
    latest = []
    for view in views:
        if not view.history:
            continue
        unseen = backward_frames(view)
        callers = [replace(c, frames=c.frames or unseen) if c.by == "backward" else c for c in view.history.callers]
        for group in view.history.groups:
            kinds = {number: _call(callers[number], 0, group.backend) for number in set(group.calls)}
            calls = [kinds[number]._replace(step=step) for number, step in zip(group.calls, group.steps, strict=True)]
            by_group[key := (group.name, group.backend, tuple(group.members))][view.rank] = group.first_seq, calls
        if view.history.groups:
            latest.append(key)
    aborted = {
        view.rank: _call(history.callers[0], view.backwards, "")
        for view in views
        if (history := view.history) and history.callers and not history.groups
    }
    found = [_align(members, aborted if key in latest else {}) for key, members in by_group.items()]
    return min(filter(None, found), key=_earliest_first, default=None)


def _earliest_first(alignment: Alignment) -> tuple[bool, int]:
    steps = (track.calls[alignment.clash].step for track in alignment.tracks if len(track.calls) > alignment.clash)
    return not alignment.is_mismatch, min(steps)


def _align(
    members: dict[int, tuple[int, list[CollectiveCall]]], aborted: dict[int, CollectiveCall]
) -> Alignment | None:
    first_seq = max(first for first, _ in members.values())
    grouped: dict[object, Track] = {}
    for rank, (first, calls) in members.items():
        own = calls[first_seq - first :]
        same = tuple((call.site, call.signature, call.step) for call in own)
        grouped.setdefault(same, Track([], own)).ranks.append(rank)
    tracks = list(grouped.values())
    shortest, longest = min(len(track.calls) for track in tracks), max(len(track.calls) for track in tracks)
    _borrow_missing_lines(tracks)
    clash = next((at for at in range(longest) if len(_sides(tracks, at, lambda call: call.signature)) > 1), None)
    if shortest and aborted:
        clash = _add_aborted(tracks, aborted, shortest - 1 if clash is None else clash)
    if not shortest or (clash is None and shortest == longest):
        return None
    return Alignment(first_seq, tracks, shortest if clash is None else clash, clash is not None)


def _borrow_missing_lines(tracks: list[Track]) -> None:
    """A rank that has exited in good health knows only the lines of its own latest calls."""
    for track in tracks:
        for at, call in enumerate(track.calls):
            if not call.caller.frames:
                theirs = (other.calls[at] for other in tracks if at < len(other.calls))
                same = next((twin for twin in theirs if twin.caller.frames and twin.signature == call.signature), call)
                track.calls[at] = same._replace(step=call.step)


def _add_aborted(tracks: list[Track], aborted: dict[int, CollectiveCall], at: int) -> int:
    """gloo aborts a rank that is sent more than it expects. Up to that call, take it to have done as the others."""
    model = max(tracks, key=lambda track: len(track.ranks)).calls
    at = min(at, len(model) - 1)
    while at and model[at - 1].caller.by == model[at].caller.by == "backward" and model[at - 1].step == model[at].step:
        at -= 1  # DDP's buckets are under way together
    for rank, last in aborted.items():
        known = (seen for track in tracks for seen in (*track.calls[at : at + 1], *track.calls[:at]))
        call = next((seen for seen in known if seen.site[:2] == last.site[:2]), last)
        tracks.append(Track([rank], [*model[:at], call._replace(step=last.step)]))
    return at


def _sides(tracks: Sequence[Track], at: int, key: Callable[[CollectiveCall], object]) -> list[Track]:
    """Merge the tracks that agree in the call at `at`, and return the largest side first."""
    sides: dict[object, Track] = {}
    for track in tracks:
        if at < len(track.calls):
            side = sides.setdefault(key(track.calls[at]), Track([], track.calls))
            side.ranks = sorted(side.ranks + track.ranks)
    return sorted(sides.values(), key=lambda side: -len(side.ranks))


def _site(call: CollectiveCall) -> object:
    return call.site


def first_out_of_step(alignment: Alignment) -> int:
    """Two different calls in a row at which all agree show that the ranks were in step there."""
    tracks, clash = alignment.tracks, alignment.clash
    sites = [frozenset(track.calls[at].site for track in tracks if at < len(track.calls)) for at in range(clash)]
    in_step = (
        at
        for at in range(clash - 1, 0, -1)
        if len(sites[at]) == len(sites[at - 1]) == 1 != len(sites[at] | sites[at - 1])
    )
    since = next(in_step, 0)
    for at in range(since, clash):
        if len(sites[at]) > 1 and sites[at] not in sites[:since]:
            pairs = itertools.permutations(_sides(tracks, at, _site)[:_MOST_SIDES], 2)
            if any(_detour(one, other, at, clash) for one, other in pairs):
                return at
    return clash


def _detour(one: Track, other: Track, at: int, clash: int) -> bool:
    """Whether `one`, after some calls of its own, makes those that `other` has made from `at` on."""
    theirs = [call.site for call in other.calls[at : clash + 1]]
    for start in range(at + 1, min(at + _LONGEST_DETOUR, len(one.calls))):
        if all(call.site == site for call, site in zip(one.calls[start:], theirs, strict=False)):
            return True
    return False


def _is_usual(track: Track, at: int, key: Callable[[CollectiveCall], object]) -> bool:
    """Whether the call at `at` is one that followed the same calls in the track's earlier steps."""
    sites, call = [made.site for made in track.calls[:at]], track.calls[at]
    repeats = len(list(itertools.takewhile(lambda site: site == sites[-1], reversed(sites))))
    # The earlier rounds of a loop that it is still in say nothing of when that loop ends.
    ends = [end for end in range(1, at) if end <= at - repeats or track.calls[end - 1].step < track.calls[at - 1].step]
    for length in (repeats + 1, 1):
        earlier = [track.calls[end] for end in ends if end >= length and sites[end - length : end] == sites[-length:]]
        if earlier:
            return key(call) in map(key, earlier)
    return False


def _is_due(track: Track, at: int) -> bool | None:
    """Whether a periodic call, such as an evaluation's, is on schedule. None if the call is not periodic."""
    call = track.calls[at]
    steps = sorted({earlier.step for earlier in track.calls[:at] if earlier.site == call.site})
    gaps = {later - earlier for earlier, later in itertools.pairwise(steps)}
    if len(steps) < 3 or len(gaps) != 1 or call.caller.by != "script" or call.step == steps[-1] or gaps == {1}:
        return None
    return call.step - steps[-1] in gaps


def _is_new(track: Track, at: int) -> bool:
    return track.calls[at].site not in map(_site, track.calls[:at])


def _is_own(one: Track, other: Track, at: int) -> bool:
    return one.calls[at].site not in map(_site, other.calls)


KnownBy = Literal["earlier_steps", "majority", "own_line", "nothing"]


def _innocent(sides: list[Track], at: int, clash: int) -> tuple[Track | None, KnownBy]:
    has_majority = len(sides[0].ranks) > len(sides[1].ranks)
    usual = [side for side in sides if _is_usual(side, at, lambda call: (call.site, call.signature))]
    if len(usual) != 1:
        usual = [side for side in sides if _is_usual(side, at, _site)]
    due = [_is_due(side, at) for side in sides]
    if len(usual) != 1 and any(is_due is not None for is_due in due):
        candidates = [side for side, is_due in zip(sides, due, strict=True) if is_due]
        usual = candidates or [side for side, is_due in zip(sides, due, strict=True) if is_due is None]
    if len(usual) == 1 and (usual[0] is sides[0] or not has_majority):
        return usual[0], "earlier_steps"
    if has_majority:  # the majority is innocent, unless it broke with its earlier steps at a line that it knows
        return (sides[0], "majority") if len(usual) != 1 or _is_new(sides[0], at) else (None, "nothing")
    if len(sides) == 2:
        for one, other in itertools.permutations(sides):
            if _is_own(one, other, at) and _detour(one, other, at, clash):
                return other, "own_line"
    return None, "nothing"


def comes_first(one: Track, other: Track, at: int) -> bool:
    """Whether `one`'s call is earlier in the script, counting on from the call before and round the loop."""

    def position(track: Track) -> tuple[int, list[int]]:
        call, before = track.calls[at], track.calls[at - 1] if at else None
        lines = [frame.line for frame in call.caller.frames]
        earlier = [frame.line for frame in before.caller.frames] if before else []
        is_repeat = before is not None and lines == earlier and call.step == before.step
        return 0 if is_repeat else 1 if lines > earlier else 2, lines

    return position(one) < position(other)


def first_divergence(alignment: Alignment, views: Sequence[RankView]) -> Diverged | None:
    at, clash = first_out_of_step(alignment), alignment.clash
    sides = _sides(alignment.tracks, at, lambda call: call.signature) if at == clash else []
    sides = (sides if len(sides) > 1 else _sides(alignment.tracks, at, _site))[:_MOST_SIDES]
    if len(sides) < 2:
        return None
    innocent, known_by = _innocent(sides, at, clash)
    how: Literal["extra", "left_out", "size", "undecided"] = "undecided"
    if innocent:
        odd = next(side for side in sides if side is not innocent)
        sides = [*(side for side in sides if side is not innocent), innocent]
        ours, theirs = odd.calls[at], innocent.calls[at]
        if ours.site == theirs.site and ours.step == theirs.step:
            how = "size"
        else:
            is_inserted = known_by == "own_line" or (_is_own(odd, innocent, at) and _detour(odd, innocent, at, clash))
            how = "extra" if is_inserted or comes_first(odd, innocent, at) else "left_out"
    elif comes_first(sides[1], sides[0], at):
        sides.reverse()
    forwards = {view.rank: view.forwards for view in views}
    is_behind = (
        forwards[sides[0].ranks[0]] != forwards[sides[-1].ranks[0]] and sides[-1].calls[at].caller.by != "script"
    )
    called = [_called(side, at) for side in sides]
    steps = min(side.calls[at].step for side in sides)
    return Diverged(how, alignment.first_seq + at, steps, called, known_by, at < clash, is_behind)


def _called(side: Track, at: int) -> Called:
    caller = side.calls[at].caller
    return Called(side.ranks, caller.name.removeprefix("all_reduce_"), caller.by, short_place(caller.frames))


def lagging(alignment: Alignment) -> tuple[list[int], CollectiveCall] | None:
    """Return the ranks with one backward pass that made no collective, and the others' call. They pair a step apart."""
    tracks = alignment.tracks[:_MOST_SIDES]
    end = min(alignment.clash, *(len(track.calls) for track in tracks))
    averaged = [at for at in range(end) if all(track.calls[at].caller.by == "backward" for track in tracks)]
    strides = [
        (at, [track.calls[at].step - track.calls[before].step for track in tracks])
        for before, at in itertools.pairwise(averaged)
    ]
    uneven = [(at, stride) for at, stride in strides if len(set(stride)) > 1]
    if len(uneven) != 1:  # if it happens more often, the ranks accumulate unequally by design
        return None
    at, stride = uneven[0]
    if min(stride) not in (earlier[0] for before, earlier in strides if before != at):
        return None
    late = [rank for track, own in zip(tracks, stride, strict=True) if own > min(stride) for rank in track.ranks]
    return late, tracks[stride.index(min(stride))].calls[at]


def evaluating_too_soon(views: Sequence[RankView]) -> tuple[list[int], CollectiveCall] | None:
    """Return the ranks that went on to an evaluation without a backward pass's collective, and the others' call.

    They have made more passes without gradients only because the others are held up before that evaluation.
    """
    passes = {view.rank: view.history.forwards_without_grad for view in views if view.history}
    if len(set(passes.values())) < 2 or not (alignment := align(views)):
        return None
    at = alignment.clash
    while at and len(_sides(alignment.tracks, at - 1, _site)) > 1:  # FSDP's all_gather calls pair up across passes
        at -= 1
    sides = sorted(_sides(alignment.tracks, at, _site), key=lambda side: side.calls[at].caller.by)
    if [side.calls[at].caller.by for side in sides] != ["backward", "forward"]:
        return None
    held_up, ahead = sides
    is_evaluating = passes[ahead.ranks[0]] > passes[held_up.ranks[0]]
    if is_evaluating and comes_first(held_up, ahead, at) and not _is_own(held_up, ahead, at):
        return ahead.ranks, held_up.calls[at]
    return None
