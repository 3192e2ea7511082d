"""Who waits for whom, from the ranks' collectives and stacks. Linear in the number of ranks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from ..observations import Collective, Group, RankView
from .model import STALL

GroupKey = tuple[str, str, int]
Ranks = frozenset[int]

_STILL = 0.9


def group_key(group: Group) -> GroupKey:
    return group.name, group.backend, group.members[0] if group.members else -1


def runs_ahead(group: Group) -> bool:
    """On a GPU backend the host only queues a collective, and spins later at whatever needs its result."""
    return group.backend != "gloo"


def first_pending(view: RankView) -> tuple[Group, Collective] | None:
    return next(((group, pending) for group in view.groups if (pending := group.pending)), None)


def is_waiting(view: RankView) -> bool:
    evidence = view.evidence
    if view.failed or not view.alive or evidence is None or view.quiet < STALL or evidence.still < _STILL:
        return False
    spinning = evidence.busy and any(group.pending and runs_ahead(group) for group in evidence.groups)
    if evidence.call is None:
        return spinning
    if evidence.call.kind == "leaving":
        return first_pending(view) is not None
    return evidence.call.kind != "inside" or spinning or not evidence.busy


class Waits:
    def __init__(self, views: Sequence[RankView]) -> None:
        self.views = {view.rank: view for view in views}
        self.everyone: Ranks = frozenset(self.views)
        self.waiting = [view for view in views if is_waiting(view)]
        self.groups: dict[GroupKey, dict[int, Group]] = defaultdict(dict)
        for view in views:
            for group in view.groups if self.is_in_this_job(view) else []:
                self.groups[group_key(group)][view.rank] = group
        self._absent: dict[tuple[GroupKey, int], Ranks] = {}
        self._not_joined: Ranks = frozenset(view.rank for view in views if not view.joined)

    def is_in_this_job(self, view: RankView) -> bool:
        """Whether the ranks of its groups are the ranks that we know."""
        return view.evidence is not None and view.evidence.world == len(self.views)

    def absent(self, group: Group, seq: int) -> Ranks:
        """The members that are not known to have entered that collective."""
        key = group_key(group)
        if (key, seq) not in self._absent:
            entered = {rank for rank, theirs in self.groups[key].items() if theirs.entered >= seq}
            self._absent[key, seq] = frozenset(group.members or self.everyone) - entered
        return self._absent[key, seq]

    def known_needs(self, view: RankView) -> list[Ranks]:
        """For each thing that the rank may be blocked on, the ranks that must act first. Empty if unknown."""
        call = view.evidence and view.evidence.call
        if not self.is_in_this_job(view):
            return []
        if call and call.kind == "joining":
            return [self._not_joined]
        if call and call.kind == "p2p":
            return [frozenset([call.peer])] if call.peer is not None and call.peer in self.views else []
        return [self.absent(group, pending.seq) for group in view.groups if (pending := group.pending)]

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
