"""Ranks that make no progress: when to warn, when to stop, and whom to name."""

import math
from collections.abc import Callable, Sequence

from ..durations import format_duration
from ..protocol.observations import RankView
from ..protocol.verdicts import STALL, Policy, Verdict
from ..words import name_ranks
from .divergence import skipped_step
from .frames import at
from .hints import lock_hint
from .waits import Waits, all_pending, first_pending, runs_ahead, spread, union

WARN_AFTER = 60.0
FIRST_COLLECTIVE_WARN_AFTER = 40.0
_WARN_GAPS, _BEAT_GAPS = 3, 10
_BEAT_LIMIT = 600.0
_PAST_GROUP_TIMEOUT = 30.0

TRANSPORT_FIX = (
    "Every rank has entered the first collective and it does not finish, so the transport is at fault, not the "
    "script. Run `ddplaunch doctor`. On one node try --nccl-p2p-off; between nodes, --nccl-ifname or --nccl-ib-off."
)
_LONG_WORK = 'If that is honest long work, raise the limit, or wrap it in `with ddplaunch.phase("name"):`.'
_LONGER_TIMEOUT = "If the wait is honest, pass a longer timeout= to init_process_group."


def _job_limit(waits: Waits, policy: Policy) -> float:
    if policy.hang_timeout is not None:
        return policy.hang_timeout
    views = waits.views.values()
    if any(view.beats for view in views):
        return max(_BEAT_LIMIT, _BEAT_GAPS * max(view.longest_gap for view in views))
    return math.inf


def _group_limit(waits: Waits) -> float:
    """gloo enforces its own timeout. NCCL's watchdog sleeps for a minute before it aborts, and sometimes cannot."""
    pending = [each for view in waits.waiting for each in all_pending(view)]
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
    """The ranks to blame, if some part of the job is past its limit with nobody at work for it."""
    alive = [view for view in waits.views.values() if view.alive]
    overdue = {view.rank for view in alive if view.quiet >= limit_of(view)}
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
    without = [view.rank for view in waiters if not first_pending(view) and not _is_leaving(view)]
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
    if TRANSPORT_FIX not in verdict.hints:
        verdict.hints = [*(hint for hint in verdict.hints if hint != _LONG_WORK), _LONGER_TIMEOUT]
    return verdict


def warn_of_stall(waits: Waits) -> Verdict | None:
    gap = max(view.longest_gap for view in waits.views.values())
    limit = FIRST_COLLECTIVE_WARN_AFTER if is_transport_fault(waits) else max(WARN_AFTER, _WARN_GAPS * gap)
    ranks = stalled(waits, lambda view: view.phase_limit or limit)
    return describe_hang(waits, ranks) if ranks else None


def is_transport_fault(waits: Waits) -> bool:
    """All ranks are in one collective, or in NCCL's set-up for it, and none has ever finished on that backend."""
    timed_out = [view for view in waits.views.values() if view.failed and first_pending(view)]
    if len(waits.waiting) + len(timed_out) < max(len(waits.views), 2):
        return False
    calls = set()
    for view in [*waits.waiting, *timed_out]:
        if view.evidence and not waits.is_in_this_job(view):
            return False
        pending, call = first_pending(view), view.call
        groups = [group for group in view.groups if not pending or group.backend == pending[0].backend]
        if any(each.finished for group in groups for each in (*group.collectives, *group.transfers)):
            return False
        if pending:
            is_together = pending[1].peer is None and pending[1].seq == 1 and not any(waits.known_needs(view))
            calls.add(pending[1].name if is_together else None)
        else:
            calls.add(call.name if call and call.kind in ("collective", "joining") and not view.backwards else None)
    named = calls - {""}  # a call in set-up has no name yet
    return len(named) <= 1 and None not in calls


def describe_hang(waits: Waits, ranks: list[int]) -> Verdict:
    first = waits.views[ranks[0]]
    evidence = first.evidence
    span = format_duration(min(waits.views[rank].quiet for rank in ranks))
    phase = f" in phase {first.phase!r}" if first.phase else ""
    if is_transport_fault(waits):
        verdict = Verdict.of("hang", ranks, f"the first collective has not finished in {span}")
        verdict.hints = [TRANSPORT_FIX]
        return verdict
    verdict = Verdict.of("hang", ranks, f"{name_ranks(ranks)} made no progress for {span}{phase}")
    if len(waits.waiting) == len(waits.views) and (skipped := skipped_step(waits.waiting)):
        verdict.details, verdict.hints = skipped.details, skipped.hints
    elif first.stopped:
        verdict.details = [f"Rank {first.rank} (pid {first.pid}) is stopped, by SIGSTOP or the like."]
    elif evidence and evidence.lock_file:
        verdict.hints = [lock_hint(evidence.lock_file)]
    elif first.call and first.call.kind == "device" and not first_pending(first):
        verdict.details = [f"Rank {first.rank} waits for its GPU: a long kernel, or a collective in a CUDA graph."]
    elif first.ending:
        verdict.details = [f"Rank {first.rank}'s script has ended, but a thread or an exit handler has not."]
    elif evidence is None and first.joined:
        verdict.details = [f"Rank {first.rank} does not answer: native code holds the GIL."]
    elif len(waits.waiting) < len(waits.views):
        verdict.hints = [_LONG_WORK]
    if evidence and evidence.in_flight:
        verdict.details += exceptions_in_flight([first])
        verdict.traceback = evidence.in_flight.traceback
    return verdict


def exceptions_in_flight(views: Sequence[RankView]) -> list[str]:
    handled = [(view.rank, error) for view in views if view.evidence and (error := view.evidence.in_flight)]
    return [f"Rank {rank} is handling an exception{at(error.frames)}: {error.headline}" for rank, error in handled[:3]]
