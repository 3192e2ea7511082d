"""Deadlocks that the evidence proves, so that no timeout is needed."""

import math
from collections import defaultdict
from collections.abc import Sequence

from ..protocol import facts
from ..protocol.observations import Collective, Evidence, Group, RankView
from ..protocol.places import short_place
from ..protocol.verdicts import Verdict
from .skips import skipped_step
from .threads import cannot_communicate
from .waits import Ranks, Signature, Waits, all_pending, is_unread, runs_ahead, signature, spread, union

_SURE_AFTER = 3.0
_SURE_ON_DEVICE_AFTER = 5.0  # the host shows only that the GPU is behind, which long kernels do too
_SHORT_TIMEOUT, _TIMEOUT_FIRES_WITHIN = 60.0, 10.0
# Calls that may block on something other than the collectives that we see pending.
_OTHER_WAITS = {"wait", "new_group", "new_subgroups", "split_group", "monitored_barrier", "send_object_list"}

Sides = dict[Signature, list[int]]


def prove_deadlock(waits: Waits) -> Verdict | None:
    if not waits.waiting or any(map(_may_catch_a_timeout, waits.waiting)):
        return None
    return find_mismatch(waits) or _left_behind(waits) or _both_receive(waits) or _cycle(waits)


def _may_catch_a_timeout(view: RankView) -> bool:
    timeout = view.evidence.shortest_timeout if view.evidence else math.inf
    return timeout <= _SHORT_TIMEOUT and view.quiet < timeout + _TIMEOUT_FIRES_WITHIN


def find_mismatch(waits: Waits, *, after_error: bool = False) -> Verdict | None:
    """Find members that made different calls under one number. After a backend error, nobody need be waiting."""
    waiting = {view.rank for view in waits.waiting}
    for members in waits.groups.values():
        any_group = next(iter(members.values()))
        if not waits.is_comparable(any_group):
            continue
        calls: dict[int, Sides] = defaultdict(lambda: defaultdict(list))
        blocking = set()
        for rank, group in members.items():
            for collective in (entry for entry in group.collectives if entry.name):
                calls[collective.seq][signature(group.backend, collective.name, collective.size)].append(rank)
                if after_error or (rank in waiting and not collective.finished):
                    blocking.add(collective.seq)
        for seq in sorted(blocking):
            if len(calls[seq]) > 1:
                # Until all members have shown their call, the odd one out may look like the majority.
                is_early = all(waits.views[rank].quiet < _SURE_AFTER for rank in members if rank in waiting)
                if waits.absent(any_group, seq) and is_early and not after_error:
                    return None
                return _mismatch([waits.views[rank] for rank in members], any_group, seq, calls[seq])
    return None


def _mismatch(members: Sequence[RankView], group: Group, seq: int, sides: Sides) -> Verdict:
    by_rank = {view.rank: view for view in members}
    ordered = sorted(sides.items(), key=lambda side: (-len(side[1]), -by_rank[side[1][0]].backwards, -side[1][0]))
    odd = [rank for _, ranks in ordered[1:] for rank in ranks]
    is_behind = by_rank[odd[0]].forwards < by_rank[ordered[0][1][0]].forwards
    verdict = skipped_step(members) or Verdict.of("desync", odd, facts.DifferentCollective(is_behind))
    verdict.facts.append(facts.Mismatch(seq, group.members, [facts.Side(*call, ranks) for call, ranks in ordered[:3]]))
    return verdict


def mismatch_from_error(views: Sequence[RankView], complainers: list[int]) -> Verdict:
    """gloo ends a rank that is sent more than it expects, often before that rank can show anything."""
    verdict = find_mismatch(Waits(views), after_error=True) or skipped_step(views)
    verdict = verdict or Verdict.of("desync", complainers, facts.UnknownMismatch())
    verdict.facts.append(facts.EndedByBackend(complainers))
    return verdict


def left_early(views: Sequence[RankView], leavers: list[int]) -> Verdict:
    first = next(view for view in views if view.rank == min(leavers))
    has_exited = not first.alive or first.ending is not None
    if verdict := skipped_step(views):
        verdict.facts.append(facts.LeftAfterwards(leavers, has_exited))
        return verdict
    joined, most = first.joined if first.is_hooked else None, max(view.backwards for view in views)
    last = facts.LastCall(first.rank, "none", "", joined, first.backwards, most)
    if first.ending and first.ending.how == "exit":
        last.call, last.at = "exit", short_place(first.ending.frames)
    elif not has_exited:
        is_there = first.call and first.call.kind == "leaving"
        last.call, last.at = "destroy_process_group", short_place(first.frames) if is_there else ""
    return Verdict.of("desync", leavers, facts.LeftEarly(leavers, has_exited), last)


def _certain_needs(waits: Waits, view: RankView) -> list[Ranks]:
    call = view.call
    needs = waits.known_needs(view)
    if call and call.kind == "p2p" and needs and view.rank not in waits.heads:
        peer = waits.views[min(needs[0])]
        theirs = peer.call
        # On NCCL a first send waits only until the peer begins any transfer with it.
        may_match = ("send", "recv") if call.name == "send" and any(map(runs_ahead, view.groups)) else ()
        # Between hosts a message may only be late, and a matching call on the other side will complete.
        is_answered = theirs and theirs.kind == "p2p" and (theirs.name != call.name or theirs.name in may_match)
        return [] if peer.host != view.host or (theirs and is_answered and theirs.peer in (None, view.rank)) else needs
    for _, operation in waits.blockers(view):
        is_awaited = operation.awaited or (call and call.name == "synchronize")
        if operation.peer is not None and not (is_awaited and _count_transfers(waits, view.rank, operation.peer)):
            return []
    return needs


def _count_transfers(waits: Waits, *ranks: int) -> bool:
    return all((evidence := waits.views[rank].evidence) and evidence.counts_transfers for rank in ranks)


def _is_known(exited: RankView) -> bool:
    """Without its last evidence, a rank that has gone may have done all that the others wait for."""
    return (exited.evidence is not None and not is_unread(exited)) or not exited.joined


def _left_behind(waits: Waits) -> Verdict | None:
    exited = frozenset(rank for rank, view in waits.views.items() if view.exit_code == 0 and _is_known(view))
    leaving = {
        rank: evidence
        for rank, view in waits.views.items()
        if (evidence := view.evidence) and evidence.has_left and not is_unread(view)
    }
    if not (exited or leaving):
        return None
    gone: dict[tuple[Ranks, int], Ranks] = {}  # thousands of ranks may share one need
    for view in waits.waiting:
        # A gloo group still works after it is destroyed, for whoever holds on to it.
        is_on_gpu = {runs_ahead(group) for group, _ in waits.blockers(view)} == {True}
        generation = view.evidence.generation if view.evidence and is_on_gpu else -1
        needs = _certain_needs(waits, view)
        for ranks in needs:
            if (ranks, generation) not in gone:
                left = {rank for rank in ranks & leaving.keys() if leaving[rank].generation == generation}
                gone[ranks, generation] = ranks & (exited | left)
        if needs and all(gone[ranks, generation] for ranks in needs):
            return left_early(list(waits.views.values()), sorted(gone[needs[0], generation]))
    return None


def _both_receive(waits: Waits) -> Verdict | None:
    """NCCL runs the single transfers between two ranks in the order of their calls, asynchronous ones too."""
    firsts: dict[tuple[str, int, int], Collective] = {}
    for view in waits.waiting:
        for group, transfer in all_pending(view):
            if transfer.peer is not None and _has_no_helper(view, _SURE_ON_DEVICE_AFTER):
                firsts.setdefault((group.name, view.rank, transfer.peer), transfer)

    def is_stuck(name: str, rank: int, peer: int) -> bool:
        first, theirs = firsts.get((name, rank, peer)), firsts.get((name, peer, rank))
        if not (first and theirs and first.name == "recv" and _count_transfers(waits, rank, peer)):
            return False
        group = next(group for group in waits.views[rank].groups if group.name == name and group.transfers)
        sends = [send for send in waits.counterparts(rank, group, first) if send.seq >= first.seq]
        is_behind = all(send.order > theirs.order and not (send.finished or send.is_batched) for send in sends)
        return not first.is_batched and is_behind

    for name, rank, peer in firsts:
        if is_stuck(name, rank, peer) and is_stuck(name, peer, rank):
            return Verdict.of("desync", [rank, peer], facts.BothReceive())
    return None


def _cycle(waits: Waits) -> Verdict | None:
    only_gpus_wait = all(view.rank in waits.heads for view in waits.waiting)
    held = [view for view in waits.waiting if _cannot_act(waits, view, only_gpus_wait=only_gpus_wait)]
    needs = {view.rank: options for view in held if (options := _certain_needs(waits, view))}
    can_go_on = spread(waits.everyone - needs.keys(), needs, enough=len)
    stuck = {rank: options for rank, options in needs.items() if rank not in can_go_on}
    if not stuck:
        return None
    circle = sorted(union(stuck.values()) & stuck.keys())
    verdict = skipped_step([waits.views[rank] for rank in stuck])
    verdict = verdict or Verdict.of("desync", circle, facts.CircularWait())
    verdict.facts.append(facts.WaitsFor({rank: sorted(stuck[rank][0]) for rank in circle[:4]}))
    return verdict


def _cannot_act(waits: Waits, view: RankView, *, only_gpus_wait: bool) -> bool:
    """Whether the rank is surely blocked on the operations that we see pending."""
    call = view.call
    if is_unread(view):
        return False
    is_host_held = bool(call and call.kind != "device" and call.name not in _OTHER_WAITS)
    is_host_held &= not (call and call.kind == "inside" and call.name != "backward")
    if view.rank in waits.heads:
        # Whatever its host does next is queued behind the awaited operation, unless it is a call on gloo.
        is_held = only_gpus_wait or call is not None
        return is_held and _has_no_helper(view, _SURE_ON_DEVICE_AFTER)
    if call and call.name == "synchronize":
        return _has_no_helper(view, _SURE_ON_DEVICE_AFTER)
    is_setting_up = any(operation.in_set_up for _, operation in all_pending(view))
    return (is_host_held or is_setting_up) and _has_no_helper(view, _SURE_AFTER)


def _has_no_helper(view: RankView, seconds: float) -> bool:
    """Whether the rank has been quiet for `seconds`, and no other thread of the script could break the tie."""
    return view.quiet >= seconds and all(map(cannot_communicate, (view.evidence or Evidence()).stacks[1:]))
