"""`--numa-binding`: the CPUs near each rank's GPU."""

import glob
import os
from collections.abc import Callable, Sequence

from ..errors import LaunchError
from ..reaper.linux import read_text

MODES = ("node", "socket", "exclusive", "core-complex")

Cpus = tuple[int, ...]


def _cpu_list(path: str) -> set[int]:
    ranges = (part.partition("-") for part in read_text(path).strip().split(",") if part)
    return {cpu for first, _, last in ranges for cpu in range(int(first), int(last or first) + 1)}


def bindings(mode: str, bus_ids: Sequence[str], allowed: set[int], sysfs: str = "/sys") -> tuple[Cpus, ...]:
    """One set of CPUs for each of the visible GPUs, always within `allowed`."""
    system = f"{sysfs}/devices/system"
    # NVML pads the PCI domain to eight digits and sysfs to four. A machine with one node says -1.
    nodes = [max(int(read_text(f"{sysfs}/bus/pci/devices/{bus.lower()[-12:]}/numa_node") or 0), 0) for bus in bus_ids]

    def groups(cpus: set[int], path_of: Callable[[int], str]) -> list[set[int]]:
        found = {min(group): group for cpu in cpus if (group := _cpu_list(path_of(cpu)) & cpus)}
        return [found[first] for first in sorted(found)]

    def last_cache(cpu: int) -> str:
        caches = glob.glob(f"{system}/cpu/cpu{cpu}/cache/index*")
        last = max(caches, key=lambda cache: int(read_text(f"{cache}/level") or 0), default="")
        return os.path.join(last, "shared_cpu_list")

    def package(cpu: int) -> str:
        return read_text(f"{system}/cpu/cpu{cpu}/topology/physical_package_id")

    result = []
    for position, node in enumerate(nodes):
        cpus = _cpu_list(f"{system}/node/node{node}/cpulist") & allowed
        turn, sharers = nodes[:position].count(node), nodes.count(node)
        if cpus and mode == "socket":
            cpus = {cpu for cpu in allowed if package(cpu) == package(min(cpus))}
        elif mode == "exclusive":
            cores = groups(cpus, lambda cpu: f"{system}/cpu/cpu{cpu}/topology/thread_siblings_list")
            cpus = set().union(*cores[turn * len(cores) // sharers : (turn + 1) * len(cores) // sharers])
        elif mode == "core-complex":
            complexes = sorted(groups(cpus, last_cache), key=len, reverse=True)
            cpus = complexes[turn % len(complexes)] if complexes else set()
        if not cpus:
            raise LaunchError(f"--numa-binding {mode}: NUMA node {node} has no CPU left for GPU {position}")
        result.append(tuple(sorted(cpus)))
    return tuple(result)
