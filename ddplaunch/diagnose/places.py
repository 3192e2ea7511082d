"""Where each rank is, with equal places grouped."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from ..protocol.facts import AwaitedAtExit, GroupLeftOut
from ..protocol.frames import Frame
from ..protocol.observations import GpuFault, RankView
from ..protocol.places import short_place
from ..protocol.verdicts import STALL, Activity, Place, Verdict
from .waits import first_pending, is_waiting

_MOST_PLACES = 5


def activity_of(view: RankView) -> Activity:
    if view.is_held:
        return Activity("paused")
    if view.failed:
        return Activity("failed")
    if not view.alive:
        return Activity("exited")
    if view.paused:
        return Activity("paused")
    if view.stopped:
        return Activity("stopped")
    if is_waiting(view):
        return _waiting_in(view)
    if view.evidence is None or not view.evidence.stacks:
        return Activity("running" if view.quiet < 2 * STALL or not view.joined else "unanswering")
    return Activity("busy" if view.evidence.busy else "idle")


def _waiting_in(view: RankView) -> Activity:
    call, pending = view.call, first_pending(view)
    if pending and not (call and call.kind == "p2p" and not pending[1].awaited):
        operation = pending[1]
        if operation.peer is not None:
            return Activity("waiting", operation.name, peer=operation.peer)
        return Activity("waiting", operation.name.removeprefix("all_reduce_"), operation.seq)
    if call is None or call.kind == "device":
        return Activity("waiting")
    return Activity("waiting", call.name, peer=call.peer)


def _called_at(view: RankView) -> list[Frame]:
    """The line of the collective that a rank waits for, if its host has run on from there."""
    pending = first_pending(view) if is_waiting(view) else None
    frames = pending[1].frames if pending else []
    return frames if short_place(frames) != short_place(view.frames) else []


def _shown_frames(frames: list[Frame], *, is_guilty: bool) -> list[Frame]:
    """Return the user's own lines, and for a guilty rank what they had called into, innermost first."""
    own = [frame for frame in reversed(frames) if frame.user]
    if not is_guilty:
        return own[:2] or frames[-1:]
    library = list(itertools.takewhile(lambda frame: not frame.user, reversed(frames)))
    # Deep in threading or selectors, the package that went there says more: a data loader, an HTTP client.
    package = [frame for frame in library[1:] if "-packages/" in frame.file][:1]
    return library[:1] + (package if library and "-packages/" not in library[0].file else []) + own[:4]


def places(views: Sequence[RankView], guilty: Sequence[int] = ()) -> list[Place]:
    grouped: dict[object, Place] = {}
    blamed = set(guilty)
    for view in views:
        ended_at = view.ending.frames if view.ending and view.ending.how != "returned" else []
        frames = (ended_at if view.failed or not view.alive else []) or view.frames or ended_at
        stuck = view.rank in blamed and not is_waiting(view)
        shown, state, host = _shown_frames(frames, is_guilty=stuck), activity_of(view), None
        if called_at := _called_at(view):
            shown, host = _shown_frames(called_at, is_guilty=False), shown[0] if shown else None
        key = (view.rank in blamed, state, tuple(shown), host)
        grouped.setdefault(key, Place([], state, shown, host)).ranks.append(view.rank)
    ordered = sorted(grouped.values(), key=lambda place: (place.ranks[0] not in blamed, -len(place.ranks)))
    rest = sorted(rank for place in ordered[_MOST_PLACES:] for rank in place.ranks)
    return ordered[:_MOST_PLACES] + ([Place(rest, Activity())] if rest else [])


def gpu_faults(views: Sequence[RankView]) -> list[GpuFault]:
    return [fault for view in views for fault in view.gpu_faults]


def located(verdict: Verdict, views: Sequence[RankView], *, everyone: bool) -> Verdict:
    """Add the guilty ranks' hosts and line, and with `everyone` where all ranks are."""
    blamed = set(verdict.ranks)
    guilty = [view for view in views if view.rank in blamed]
    several_nodes = len({view.host for view in views}) > 1
    is_explained = any(isinstance(fact, GroupLeftOut | AwaitedAtExit) for fact in verdict.facts)
    notes = guilty[0].notes if guilty and not is_explained else []
    shown = views if everyone else [view for view in guilty if view.frames and not verdict.traceback]
    return replace(
        verdict,
        hosts=verdict.hosts or (list(dict.fromkeys(view.host for view in guilty)) if several_nodes else []),
        where=verdict.where or short_place(_called_at(guilty[0]) or guilty[0].frames if guilty else []),
        places=places(shown, verdict.ranks) if everyone or verdict.kind == "crash" else [],
        gpu_faults=[] if verdict.kind == "ok" else gpu_faults(views),
        facts=verdict.facts + notes,
    )
