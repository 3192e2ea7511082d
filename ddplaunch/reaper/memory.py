"""Host memory, as Linux and the job's cgroup account for it."""

import contextlib
import os
from pathlib import PurePosixPath

from .linux import read_text


def _numbers(path: str) -> dict[str, int]:
    rows = (line.split() for line in read_text(path).splitlines())
    numeric = (row for row in rows if row[1:] and row[1].isdecimal())
    return {row[0].rstrip(":"): int(row[1]) * (1024 if row[-1] == "kB" else 1) for row in numeric}


def own_share(pid: int) -> int:
    """Return the process's bytes that no file backs, shared pages divided among sharers. This walks its page tables."""
    sizes = _numbers(f"/proc/{pid}/smaps_rollup")
    return sizes["Pss_Anon"] + sizes["Pss_Shmem"] if "Pss_Anon" in sizes else sizes.get("Pss", 0)


def resident(pid: int) -> int | None:
    return _numbers(f"/proc/{pid}/status").get("VmRSS")


def headroom(root: str = "") -> tuple[int, int, bool]:
    """Return (bytes left, the limit, whether a cgroup sets that limit). The page cache counts as left."""
    host = _numbers(f"{root}/proc/meminfo")
    found = [(host.get("MemAvailable", 0), host.get("MemTotal", 0), False)]
    for line in read_text(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("memory", ""):
            continue
        mount, name = ("/memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        # Slurm and Kubernetes set the limit on a group above ours.
        for group in (path, *PurePosixPath(path).parents):
            folder = f"{root}/sys/fs/cgroup{mount}{group}"
            if (limit := read_text(f"{folder}/{name}").strip()).isdecimal():
                sizes = _numbers(f"{folder}/memory.stat")
                used = sum(sizes.get(key, 0) for key in ("anon", "shmem", "total_rss", "total_shmem"))
                found.append((max(int(limit) - used, 0), int(limit), True))
    return min(found)


def shared_memory() -> tuple[int, int]:
    """What is used of /dev/shm, and its size."""
    with contextlib.suppress(OSError):
        status = os.statvfs("/dev/shm")
        return (status.f_blocks - status.f_bfree) * status.f_frsize, status.f_blocks * status.f_frsize
    return 0, 0
