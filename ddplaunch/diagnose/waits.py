"""Who waits for whom, from the ranks' collectives and stacks. Linear in the number of ranks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from ..protocol.observations import AT_ONCE, STILL, Collective, Group, RankView
from ..protocol.verdicts import STALL
from .readings import calls_sleep

GroupKey = tuple[str, str, int]
Ranks = frozenset[int]
Signature = tuple[str, int | None]  # a name, and a size where that must be equal
Pending = tuple[Group, Collective]

_BUFFERED_SEND = 1 << 20  # NCCL may finish a smaller send before its receive is called
# Operations whose inputs must have the same size on every member.
_EQUAL_SIZED = {"all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base"}
_COUNTERPARTS = {"send": "recv", "recv": "send"}


def group_key(group: Group) -> GroupKey:
    return group.name, group.backend, group.members[0] if group.members else -1


def runs_ahead(group: Group) -> bool:
    """On a GPU backend the host only queues a collective, and spins later at whatever needs its result."""
    return group.backend != "gloo"


def signature(backend: str, name: str, size: int) -> Signature:
    if backend != "gloo" and name == "all_reduce_barrier":
        return "all_reduce", 4  # a barrier is only this all-reduce, and would match one
    return name, size if name in _EQUAL_SIZED else None


def all_pending(view: RankView) -> list[Pending]:
    """Each group's oldest unfinished collective, and its unfinished sends and receives."""
    operations = ((group, operation) for group in view.groups for operation in (group.pending, *group.transfers))
    return [(group, operation) for group, operation in operations if operation and not operation.finished]


def head(view: RankView) -> Pending | None:
    """The oldest unfinished operation that the rank's GPU is known to wait for, wherever its host has got to."""
    operations = ((group, operation) for group in view.groups for operation in (*group.collectives, *group.transfers))
    awaited = [(group, operation) for group, operation in operations if operation.awaited and not operation.finished]
    return min(awaited, key=lambda pending: pending[1].order, default=None)


def first_pending(view: RankView) -> Pending | None:
    """Return the pending operation that best explains why the rank waits."""
    pending = all_pending(view)
    on_host = next((entry for entry in pending if not runs_ahead(entry[0])), None)
    oldest = min(pending, key=lambda entry: (not entry[1].in_set_up, entry[1].order), default=None)
    return on_host or head(view) or oldest


def is_unread(view: RankView) -> bool:
    """Whether the rank's collectives are unknown for now, so that it may have entered any of them."""
    return view.evidence is not None and view.evidence.recorder != "read"


def _is_asleep(view: RankView) -> bool:
    """Whether the rank is in a wait of Python's, and so not in one for the GPU."""
    top = view.frames[-1] if view.frames else None
    return calls_sleep(view) or (top is not None and not (top.user or "-packages/" in top.file))


def is_waiting(view: RankView) -> bool:
    evidence = view.evidence
    if view.failed or not view.alive or evidence is None or view.quiet < STALL or evidence.still < STILL:
        return False
    if evidence.recorder == "put_off":
        return evidence.call is not None or (evidence.busy and not evidence.has_left)
    spinning = evidence.busy and any(group.pending and runs_ahead(group) for group in evidence.groups)
    if evidence.call is None:  # any CUDA call blocks once the GPU's queue is full
        return spinning or (head(view) is not None and not _is_asleep(view))
    if evidence.call.kind == "leaving":  # NCCL's clean-up waits for the other ranks
        return any(group.pending or runs_ahead(group) for group in evidence.groups)
    if evidence.call.kind == "inside" and evidence.busy:
        return spinning or head(view) is not None
    return True


class Waits:
    """Who waits for whom in one snapshot of the ranks. It caches answers, so make a new one when the views change."""

    def __init__(self, views: Sequence[RankView]) -> None:
        self.views = {view.rank: view for view in views}
        self.everyone: Ranks = frozenset(self.views)
        self.waiting = [view for view in views if is_waiting(view)]
        met_at = {(e.generation, e.store) for view in views if (e := view.evidence) and e.world and e.store}
        self._is_one_job = len(met_at) == len({generation for generation, _ in met_at})
        self.groups: dict[GroupKey, dict[int, Group]] = defaultdict(dict)
        for view in filter(self.is_in_this_job, views):
            for group in view.groups:
                self.groups[group_key(group)][view.rank] = group
        self.heads = {view.rank: pending for view in views if (pending := head(view))}
        self._absent: dict[tuple[GroupKey, int], Ranks] = {}
        self._held_up: dict[tuple[GroupKey, int], Ranks] = {}
        self._incomparable = {group_key(group) for view in views for group in view.groups if not group.comparable}
        self.shifted = [members for members in self.groups.values() if self._have_failed_unequally(members)]
        self._incomparable |= {group_key(group) for members in self.shifted for group in members.values()}
        self._not_joined: Ranks = frozenset(view.rank for view in views if not view.joined)

    def _have_failed_unequally(self, members: Mapping[int, Group]) -> bool:
        """A call that only one rank was refused has shifted its numbers. One that ended its rank shifts nothing."""
        return len({group.failed_calls for rank, group in members.items() if not self.views[rank].failed}) > 1

    def is_in_this_job(self, view: RankView) -> bool:
        """Whether the rank numbers in this view's groups are those of our job."""
        return self._is_one_job and view.evidence is not None and view.evidence.world == len(self.views)

    def is_comparable(self, group: Group) -> bool:
        return group_key(group) not in self._incomparable

    def absent(self, group: Group, seq: int) -> Ranks:
        """Return the members not known to have entered that collective; empty where numbers do not compare."""
        key = group_key(group)
        if (key, seq) not in self._absent:
            entered = {rank for rank, theirs in self.groups[key].items() if theirs.entered >= seq}
            members = (group.members or self.everyone) if self.is_comparable(group) else []
            self._absent[key, seq] = frozenset(members) - entered
        return self._absent[key, seq]

    def _is_queued_behind_another(self, rank: int, operations: Iterable[Collective], seq: int) -> bool:
        first = self.heads[rank][1] if rank in self.heads else None
        if first is None or first.awaited != AT_ONCE:
            return False
        return any(entry.seq == seq and not entry.finished and entry.order > first.order for entry in operations)

    def _missing_from_collective(self, group: Group, seq: int) -> Ranks:
        """Return the members that have not entered the collective, or else those whose GPUs cannot get to it."""
        key = group_key(group)
        if (key, seq) not in self._held_up:
            members = self.groups[key].items() if self.is_comparable(group) else []
            self._held_up[key, seq] = self.absent(group, seq) or frozenset(
                rank for rank, theirs in members if self._is_queued_behind_another(rank, theirs.collectives, seq)
            )
        return self._held_up[key, seq]

    def counterparts(self, rank: int, group: Group, transfer: Collective) -> list[Collective]:
        """The peer's receives for a send, or its sends for a receive."""
        theirs = self.groups[group_key(group)].get(-1 if transfer.peer is None else transfer.peer)
        wanted = _COUNTERPARTS[transfer.name], rank
        return [other for other in theirs.transfers if (other.name, other.peer) == wanted] if theirs else []

    def _missing_from(self, rank: int, group: Group, operation: Collective) -> Ranks:
        if operation.peer is None:
            return self._missing_from_collective(group, operation.seq)
        if operation.name == "send" and operation.size < _BUFFERED_SEND:
            return frozenset()
        theirs = self.counterparts(rank, group, operation)
        is_called = any(other.seq >= operation.seq for other in theirs)
        is_missing = not is_called or self._is_queued_behind_another(operation.peer, theirs, operation.seq)
        return frozenset([operation.peer] if is_missing else [])

    def blockers(self, view: RankView) -> list[Pending]:
        """The operations that the rank may be blocked on."""
        return [self.heads[view.rank]] if view.rank in self.heads else all_pending(view)

    def known_needs(self, view: RankView) -> list[Ranks]:
        """For each thing that the rank may be blocked on, the ranks that must act first. Empty if unknown."""
        call = view.call
        if not self.is_in_this_job(view):
            return []
        if call and call.kind == "joining":
            return [self._not_joined]
        if call and call.kind == "p2p" and view.rank not in self.heads:
            return [frozenset([call.peer])] if call.peer is not None and call.peer in self.views else []
        return [self._missing_from(view.rank, *pending) for pending in self.blockers(view)]

    def needs(self, view: RankView) -> list[Ranks]:
        """As `known_needs`, but where nobody in particular is missing, anyone may be the cause."""
        return [ranks for ranks in self.known_needs(view) if ranks] or [self.everyone]


def spread(start: Iterable[int], needs: Mapping[int, list[Ranks]], enough: Callable[[Ranks], int]) -> set[int]:
    """Grow `start` by each rank that has a need of which `enough` members are already in the set.

    Thousands of ranks share one need, so each distinct need is counted down only once.
    """
    needed_by: dict[Ranks, list[int]] = defaultdict(list)
    for rank, options in needs.items():
        for ranks in options:
            needed_by[ranks].append(rank)
    missing = {ranks: enough(ranks) for ranks in needed_by}
    member_of: dict[int, list[Ranks]] = defaultdict(list)
    for ranks in needed_by:
        for rank in ranks:
            member_of[rank].append(ranks)
    queue = [*start, *(rank for ranks, left in missing.items() if left <= 0 for rank in needed_by[ranks])]
    reached: set[int] = set()
    for rank in queue:
        if rank not in reached:
            reached.add(rank)
            for ranks in member_of[rank]:
                missing[ranks] -= 1
                if missing[ranks] == 0:
                    queue += needed_by[ranks]
    return reached


def union(needs: Iterable[list[Ranks]]) -> set[int]:
    return {rank for ranks in {ranks for options in needs for ranks in options} for rank in ranks}
