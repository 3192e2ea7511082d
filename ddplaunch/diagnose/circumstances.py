"""What other ranks, or earlier moments, add to a final verdict."""

from collections.abc import Sequence
from dataclasses import replace

from ..protocol import facts
from ..protocol.crash_causes import EmptyLoader, LoadedOntoGpu, OutOfGpuMemory, StaleRendezvous
from ..protocol.observations import Fact, RankView
from ..protocol.verdicts import Verdict
from ..words import accumulates


def with_circumstances(verdict: Verdict, views: Sequence[RankView]) -> Verdict:
    first = next((view for view in views if view.rank in verdict.ranks), None)
    if first is None or verdict.kind not in ("crash", "desync", "hang"):
        return verdict
    said = [_among_ranks(fact, first, views) if isinstance(fact, OutOfGpuMemory) else fact for fact in verdict.facts]
    if not any(isinstance(fact, EmptyLoader) for fact in said):
        said += [seen for seen in first.observed(EmptyLoader) if seen.step == first.backwards][-1:]
    stale = [seen for view in views for seen in view.observed(StaleRendezvous)]
    if stale and not any(view.backwards or view.forwards for view in views):
        said = [fact for fact in said if not isinstance(fact, facts.MayBeLongWork)] + stale[:1]
    if accumulates(first.updates, first.backwards):  # then our steps match nothing in the script's log
        said.append(facts.Counted(first.rank, first.updates, first.backwards))
    return replace(verdict, facts=said)


def _among_ranks(fact: OutOfGpuMemory, own: RankView, views: Sequence[RankView]) -> Fact:
    neighbours = [view for view in views if view.host == own.host]
    ranks = {view.pid: view.rank for view in neighbours}
    others = [replace(holder, rank=ranks.get(holder.pid)) for holder in fact.others if holder.pid != own.pid]
    fact = replace(fact, others=others)
    loads = {
        view.rank: seen.at for view in neighbours for seen in view.observed(LoadedOntoGpu) if seen.subject == fact.gpu
    }
    if len(loads) > 1 and fact.cause in ("", "checkpoint", "first_update"):
        return replace(fact, cause="checkpoint", loaders=sorted(loads), at=fact.at or loads[min(loads)])
    return fact
