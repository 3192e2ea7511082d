"""What the GPUs' memory says about a job. Pure: NVML's readings come in as arguments."""

from collections.abc import Callable, Sequence

from ..protocol.facts import CrowdedGpu
from ..words import size
from .nvml import Usage

_FILLED_SHARE = 0.25
_NOISE = 200 << 20


def filled_by_others(entries: Sequence[str], usages: Sequence[Usage]) -> list[str]:
    return [
        f"GPU {entry} already has {size(usage.used)} of {size(usage.total)} in use"
        + (f" by pid {max(usage.processes, key=usage.processes.__getitem__)}" if usage.processes else "")
        + "; pick others with --gpus, or look for leftovers with `ddplaunch clean`"
        for entry, usage in zip(entries, usages, strict=False)
        if usage.used > _FILLED_SHARE * usage.total
    ]


def crowding(rank_pids: Sequence[int], before: Sequence[Usage], now: Sequence[Usage]) -> CrowdedGpu | None:
    """Find the ranks, other than the first, that have a context on the first GPU."""
    if not 1 < len(rank_pids) <= len(now):
        return None
    new = [
        {pid: used for pid, used in after.processes.items() if pid not in prior.processes}
        for prior, after in zip(before, now, strict=True)
    ]
    if any(pid in processes for processes in new for pid in rank_pids):
        guests = {rank: new[0][pid] for rank, pid in enumerate(rank_pids) if rank and pid in new[0]}
    else:  # NVML counts pids in another namespace: take a newcomer to rank N's GPU to be rank N
        guests = {rank: new[0][pid] for rank in range(1, len(rank_pids)) for pid in new[rank] if pid in new[0]}
    return CrowdedGpu(list(guests), sum(guests.values())) if guests else None


def still_held(before: Sequence[Usage], now: Sequence[Usage], is_stranger: Callable[[int], bool]) -> dict[int, int]:
    """Bytes by GPU that the job has not given back. Growth is not ours where a stranger has moved in."""
    return {
        position: after.used - prior.used
        for position, (prior, after) in enumerate(zip(before, now, strict=True))
        if after.used > prior.used + _NOISE and not any(is_stranger(pid) for pid in after.processes)
    }
