"""The rank that the others keep waiting for."""

from collections.abc import Mapping
from statistics import median

_CLEAR_GAP = 0.3
_FEWEST_SAMPLES = 20
_WIDEST_SPREAD = 3  # GPUs that average their gradients are never much more than a step apart


def shares_ahead(positions: Mapping[int, Mapping[int, int]]) -> dict[int, float]:
    """From each GPU's positions by tick: the share of the time in which it was ahead of the last, and so waiting."""
    ticks = set.intersection(*(set(samples) for samples in positions.values())) if positions else set()
    lasts = {tick: min(samples[tick] for samples in positions.values()) for tick in ticks}
    leads = [{rank: samples[tick] - last for rank, samples in positions.items()} for tick, last in lasts.items()]
    if len(leads) < _FEWEST_SAMPLES or any(max(lead.values()) > _WIDEST_SPREAD for lead in leads):
        return {}
    return {rank: sum(lead[rank] > 0 for lead in leads) / len(leads) for rank in positions}


def straggler(wait_shares: Mapping[int, float]) -> tuple[int, float] | None:
    """From each rank's share of time in collectives: the rank, and the share of the others' time that it costs."""
    if len(wait_shares) < 2:
        return None
    slowest = min(wait_shares, key=wait_shares.__getitem__)
    cost = median(share for rank, share in wait_shares.items() if rank != slowest) - wait_shares[slowest]
    return (slowest, cost) if cost >= _CLEAR_GAP else None
