"""Ranks that make no progress: when to warn, when to stop, and whom to name."""

import math
from collections.abc import Callable, Sequence

from ..protocol import facts
from ..protocol.observations import Fact, RankView
from ..protocol.places import place_of, short_place
from ..protocol.verdicts import STALL, Finding, Policy, Verdict
from .new_groups import group_left_out
from .places import gpu_faults, places
from .readings import has_met_watchdog
from .skips import skipped_step
from .waits import Waits, all_pending, first_pending, is_unread, runs_ahead, spread, union

WARN_AFTER = 60.0
FIRST_COLLECTIVE_WARN_AFTER = 40.0
_WARN_GAPS, _BEAT_GAPS = 3, 10
_BEAT_LIMIT = 600.0
_PAST_GROUP_TIMEOUT = 30.0


def _job_limit(waits: Waits, policy: Policy) -> float:
    if policy.hang_timeout is not None:
        return policy.hang_timeout
    views = waits.views.values()
    if any(view.beats for view in views):
        return max(_BEAT_LIMIT, _BEAT_GAPS * max(view.longest_gap for view in views))
    return math.inf


def _group_limit(waits: Waits) -> float:
    """gloo enforces its own timeout. NCCL's watchdog sleeps for a minute before it aborts, and sometimes cannot."""
    pending = [entry for view in waits.waiting for entry in all_pending(view)]
    # No timeout covers NCCL's set-up, so torch lets a rank wait there for a late one for as long as it takes.
    timeouts = [
        group.timeout
        for group, operation in pending
        if not operation.in_set_up or (operation.peer is None and not waits.absent(group, operation.seq))
    ]
    if timeouts and all(runs_ahead(group) for group, _ in pending):
        return max(timeouts) + _PAST_GROUP_TIMEOUT
    return math.inf


def stalled(waits: Waits, limit_of: Callable[[RankView], float]) -> list[int]:
    """Return the ranks to blame, if some part of the job is past its limit with nobody at work for it."""
    suspects = _suspects(waits, limit_of)
    return [] if any(waits.views[rank].owes_answer for rank in suspects) else suspects


def _suspects(waits: Waits, limit_of: Callable[[RankView], float]) -> list[int]:
    alive = [view for view in waits.views.values() if view.alive]
    overdue = {view.rank for view in alive if view.quiet >= limit_of(view) and not view.is_unwatched}
    if not overdue:
        return []
    needs = {view.rank: waits.needs(view) for view in waits.waiting}
    # A rank that has only just exited may have ended a wait of which we have not yet heard.
    at_work = [view.rank for view in waits.views.values() if (view.alive or view.quiet < STALL)]
    excused = spread(set(at_work) - overdue, needs, enough=lambda _: 1)
    hung = {rank: options for rank, options in needs.items() if rank not in excused}
    idle = overdue - needs.keys()
    if hung:
        return sorted(union(hung.values()) & idle) or _odd_ones([waits.views[rank] for rank in hung])
    promised = {rank for rank in idle if waits.views[rank].beats or waits.views[rank].phase_limit}
    if len(overdue) == len(alive):
        return _longest_quiet([waits.views[rank] for rank in idle])
    return sorted(promised)


def _longest_quiet(views: Sequence[RankView]) -> list[int]:
    """Nobody is seen waiting, so all are named, unless some went on for a good while after the first had stopped."""
    longest = max((view.quiet for view in views), default=0.0)
    return sorted(view.rank for view in views if view.quiet > longest / 2)


def _odd_ones(waiters: Sequence[RankView]) -> list[int]:
    """Everyone seems to wait: suspect those with no collective to wait for, then those that are behind."""
    without = [view.rank for view in waiters if not (first_pending(view) or _is_leaving(view) or is_unread(view))]
    most = max(view.backwards for view in waiters)
    behind = [view.rank for view in waiters if view.backwards < most]
    return sorted(without if 0 < len(without) < len(waiters) else behind or [view.rank for view in waiters])


def _is_leaving(view: RankView) -> bool:
    return bool(view.call and view.call.kind == "leaving")


def judge_hang(waits: Waits, policy: Policy) -> Verdict | None:
    if policy.hang_timeout == math.inf:
        return None
    own_limit = _job_limit(waits, policy)
    limit = min(own_limit, _group_limit(waits)) if policy.hang_timeout is None else own_limit
    ranks = stalled(waits, lambda view: view.phase_limit or limit)
    if not ranks:
        return None
    verdict = describe_hang(waits, ranks)
    return past_group_timeout(verdict) if limit < own_limit and not waits.views[ranks[0]].phase_limit else verdict


def past_group_timeout(verdict: Verdict) -> Verdict:
    if not isinstance(verdict.facts[0], facts.FirstCollectiveStuck | facts.GroupLeftOut):
        verdict.facts = [*(fact for fact in verdict.facts if fact != facts.MayBeLongWork()), facts.PastGroupTimeout()]
    return verdict


def find_stall(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    is_quiet = any(view.alive and view.quiet >= STALL for view in views) and not any(view.paused for view in views)
    if not (is_quiet and policy.sees_progress):
        return []
    waits, gap = Waits(views), max(view.longest_gap for view in views)
    limit = FIRST_COLLECTIVE_WARN_AFTER if is_transport_fault(waits) else max(WARN_AFTER, _WARN_GAPS * gap)
    ranks = stalled(waits, lambda view: view.phase_limit or limit)
    if not ranks:
        return []
    hang = describe_hang(waits, ranks)
    ranks, first, (cause, *rest) = hang.ranks, waits.views[hang.ranks[0]], hang.facts
    if faults := gpu_faults(views):
        rest.insert(0, facts.GpuFaults(faults))
    subject = f"{first.rank} {first.backwards + first.beats}"  # so that its next stall is said too
    said = [cause, facts.JobGoesOn(), *rest]
    return [Finding("stall", ranks, said, subject, hang.where or short_place(first.frames), places(views, ranks))]


def is_transport_fault(waits: Waits) -> bool:
    """Whether all ranks are in one collective, or in NCCL's set-up for it, and none has finished on that backend."""
    # A rank whose watchdog has just logged the timeout no longer looks as if it waited, and has yet to fail.
    ending = (view for view in waits.views.values() if view.failed or has_met_watchdog(view))
    held = {view.rank: view for view in (*waits.waiting, *filter(first_pending, ending))}
    if len(held) < max(len(waits.views), 2):
        return False
    calls = set()
    for view in held.values():
        if view.evidence and (is_unread(view) or not waits.is_in_this_job(view)):
            return False
        pending, call = first_pending(view), view.call
        groups = [group for group in view.groups if not pending or group.backend == pending[0].backend]
        if any(operation.finished for group in groups for operation in (*group.collectives, *group.transfers)):
            return False
        if pending:
            is_together = pending[1].peer is None and pending[1].seq == 1 and not any(waits.known_needs(view))
            calls.add(pending[1].name if is_together else None)
        else:
            calls.add(call.name if call and call.kind in ("collective", "joining") and not view.backwards else None)
    named = calls - {""}  # a call in set-up has no name yet
    return len(named) <= 1 and None not in calls


def describe_hang(waits: Waits, ranks: list[int]) -> Verdict:
    first, seconds = waits.views[ranks[0]], round(min(waits.views[rank].quiet for rank in ranks), 3)
    if left_out := group_left_out(list(waits.views.values())):
        return Verdict.of("hang", *left_out, where=left_out[1].at)
    if is_transport_fault(waits):
        return Verdict.of("hang", ranks, facts.FirstCollectiveStuck(seconds))
    verdict = Verdict.of("hang", ranks, facts.NoProgress(seconds, first.phase))
    if reason := _why_stuck(waits, first):
        verdict.facts.append(reason)
    if isinstance(reason, facts.AwaitedAtExit) and (frame := reason.awaited[0].frame):
        verdict.where = place_of(frame)
    if first.evidence and first.evidence.in_flight:
        verdict.facts += exceptions_in_flight([first])
        verdict.traceback = first.evidence.in_flight.traceback
    return verdict


def _why_stuck(waits: Waits, view: RankView) -> Fact | None:
    does_everyone_wait = len(waits.waiting) == len(waits.views)
    if does_everyone_wait and (skipped := skipped_step(waits.waiting)):
        return skipped.facts[0]
    if view.stopped:
        return facts.StuckRank(view.rank, view.pid, "stopped")
    if view.evidence and view.evidence.lock_file:
        return facts.BuildLock(view.evidence.lock_file)
    if view.call and view.call.kind == "device" and not first_pending(view):
        return facts.StuckRank(view.rank, view.pid, "gpu")
    if view.ending and view.evidence and view.evidence.awaited_at_exit:
        return facts.AwaitedAtExit(view.evidence.awaited_at_exit)
    if view.ending:
        return facts.StuckRank(view.rank, view.pid, "exit")
    if view.evidence is None and view.joined:
        return facts.StuckRank(view.rank, view.pid, "gil")
    return None if does_everyone_wait else facts.MayBeLongWork()


def exceptions_in_flight(views: Sequence[RankView]) -> list[Fact]:
    errors = [(view.rank, error) for view in views if view.evidence and (error := view.evidence.in_flight)]
    handled = [facts.Handled(rank, short_place(error.frames), error.headline) for rank, error in errors[:3]]
    return [facts.HandlingExceptions(handled)] if handled else []
