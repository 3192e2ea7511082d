"""Collectives that differed between ranks, in a job that ran to its end. NCCL can finish small ones without a wait.

The proof is in the latest collectives of each group, which every rank sends as its script ends. Unequal counts alone
prove nothing, since a rank's threads and exit handlers may make further calls after that.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ..protocol import facts
from ..protocol.observations import Group, RankView
from ..protocol.verdicts import Finding, Policy
from .waits import Signature, Waits, runs_ahead, signature


def find_unmatched(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    if any(view.exit_code != 0 for view in views):
        return []
    waits = Waits(views)
    for members in waits.groups.values():
        group = next(iter(members.values()))
        if runs_ahead(group) and waits.is_comparable(group) and (mismatch := _first_mismatch(members)):
            ranks = sorted(rank for side in mismatch.sides for rank in side.ranks)
            return [Finding("collectives_differ", ranks, [facts.CollectivesDiffer(), mismatch])]
    return []


def _first_mismatch(members: Mapping[int, Group]) -> facts.Mismatch | None:
    calls = {rank: _plain_calls(group) for rank, group in members.items()}
    is_from_the_start = all(len(group.collectives) == group.entered for group in members.values())
    compared = max(map(len, calls.values())) if is_from_the_start else min(map(len, calls.values()))
    endings = {tuple(reversed(own.values()))[:compared] for own in calls.values()}
    if len(endings) == 1:  # a call that never ran may have shifted one rank's numbers, which does no harm
        return None
    by_seq: dict[int, dict[Signature, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, own in calls.items():
        for seq, call in own.items():
            by_seq[seq][call].append(rank)
    for seq, sides in sorted(by_seq.items()):
        if len(sides) > 1:
            largest = sorted(sides.items(), key=lambda side: -len(side[1]))[:3]
            group = next(iter(members.values()))
            return facts.Mismatch(seq, group.members, [facts.Side(*call, ranks) for call, ranks in largest])
    return None


def _plain_calls(group: Group) -> dict[int, Signature]:
    """Return the calls that only their equal can match, by number.

    Those of no fixed size are left out, since they have several names or are made of sends; and so are empty ones,
    which NCCL skips.
    """
    calls = {call.seq: signature(group.backend, call.name, call.size) for call in group.collectives}
    return {seq: (name, size) for seq, (name, size) in calls.items() if size}
