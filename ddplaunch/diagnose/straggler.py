"""The rank that the others keep waiting for."""

from collections.abc import Mapping
from statistics import median

_CLEAR_GAP = 0.3


def straggler(wait_shares: Mapping[int, float]) -> tuple[int, float] | None:
    """From each rank's share of time in collectives: the rank, and the share of the others' time that it costs."""
    if len(wait_shares) < 2:
        return None
    slowest = min(wait_shares, key=wait_shares.__getitem__)
    cost = median(share for rank, share in wait_shares.items() if rank != slowest) - wait_shares[slowest]
    return (slowest, cost) if cost >= _CLEAR_GAP else None
