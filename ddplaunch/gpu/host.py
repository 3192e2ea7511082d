"""What about this host bears on multi-GPU training."""

import glob
import itertools
import os
import resource
import shutil
import socket
from collections import defaultdict
from dataclasses import dataclass

from ..network import interfaces
from ..reaper.linux import read_text
from ..words import size
from . import nccl, nvml
from .devices import Visible
from .memory import filled_by_others

_SMALL_SHM = 1 << 30
_ACS_CAPABILITY, _ACS_REDIRECTS = 0x000D, 0b1101  # source validation, request and completion redirect


@dataclass
class HostCheck:
    name: str
    value: str
    state: str = "ok"  # or "warning", or "broken"
    advice: str = ""


def shared_memory() -> HostCheck:
    if not os.path.isdir("/dev/shm"):
        return HostCheck("/dev/shm", "absent")
    usage = shutil.disk_usage("/dev/shm")
    value = f"{size(usage.free)} free of {size(usage.total)}"
    if usage.free < _SMALL_SHM:
        return HostCheck("/dev/shm", value, "warning", "NCCL and data loaders need more; in Docker, pass --shm-size=8g")
    return HostCheck("/dev/shm", value)


def gpu_findings(visible: Visible) -> list[HostCheck]:
    findings = [HostCheck("driver", nvml.driver_version() or "none found")]
    gpus = [(device.entry, device.gpu) for device in visible.devices if device.gpu]
    for entry, gpu in gpus:
        usage = nvml.usage(gpu.uuid)
        advice = "".join(filled_by_others([entry], [usage]))
        value = f"{gpu.name}, {size(usage.used)} of {size(usage.total)} used, {gpu.bus_id}"
        findings.append(HostCheck(f"GPU {entry[:12]}", value, "warning" if advice else "ok", advice))
    links = defaultdict(list)
    for (first_entry, first), (second_entry, second) in itertools.combinations(gpus, 2):
        links[nvml.link(first, second)].append(f"{first_entry[:12]}-{second_entry[:12]}")
    findings += [HostCheck("topology", f"{link}: {' '.join(pairs)}") for link, pairs in links.items()]
    warnings = visible.warnings + nccl.inherited_warnings(os.environ, {})
    return findings + [HostCheck("environment", warning, "warning") for warning in warnings]


def iommu(has_peers: bool, sysfs: str = "/sys") -> HostCheck:
    kinds = {read_text(path).strip() for path in glob.glob(f"{sysfs}/kernel/iommu_groups/*/type")}
    if not glob.glob(f"{sysfs}/class/iommu/*"):
        return HostCheck("IOMMU", "off")
    if kinds == {"identity"} or (not kinds and "iommu=pt" in read_text("/proc/cmdline")):
        return HostCheck("IOMMU", "on, passing through")
    if not has_peers:
        return HostCheck("IOMMU", "on, translating")
    advice = "a common cause of P2P hangs; on bare metal an administrator can boot with iommu=pt"
    return HostCheck("IOMMU", "on, translating", "warning", advice)


def redirects_p2p(config: bytes) -> bool:
    """Whether a PCI bridge's extended configuration space has ACS sending peer traffic up to the CPU."""
    offset = 0x100
    for _ in range(480):  # the most that fit, should the list loop
        if not 0x100 <= offset <= len(config) - 8:
            break
        header = int.from_bytes(config[offset : offset + 4], "little")
        if header & 0xFFFF == _ACS_CAPABILITY:
            return bool(config[offset + 6] & _ACS_REDIRECTS)
        offset = header >> 20
    return False


def acs(has_peers: bool, sysfs: str = "/sys") -> HostCheck:
    configs = []
    for device in glob.glob(f"{sysfs}/bus/pci/devices/*"):
        if read_text(f"{device}/class").startswith("0x0604") and os.access(f"{device}/config", os.R_OK):
            with open(f"{device}/config", "rb") as file:
                configs.append(file.read())
    if configs and all(len(config) <= 64 for config in configs):
        return HostCheck("ACS", "unknown without root; look for SrcValid+ in `sudo lspci -vvv`")
    if not (bridges := sum(map(redirects_p2p, configs))):
        return HostCheck("ACS", "off")
    if not has_peers:
        return HostCheck("ACS", f"on at {bridges} bridges")
    advice = "it can slow or hang P2P; on bare metal an administrator can turn it off, but a VM needs it"
    return HostCheck("ACS", f"on at {bridges} bridges", "warning", advice)


def limits() -> HostCheck:
    files, locked = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK))
    most_files = "unlimited" if files == resource.RLIM_INFINITY else files
    most_locked = "unlimited" if locked == resource.RLIM_INFINITY else size(locked)
    value = f"{most_files} open files, {most_locked} locked memory"
    if glob.glob("/sys/class/infiniband/*") and locked != resource.RLIM_INFINITY:
        advice = "InfiniBand needs `ulimit -l unlimited` (Docker: --ulimit memlock=-1)"
        return HostCheck("limits", value, "warning", advice)
    return HostCheck("limits", value)


def network() -> list[HostCheck]:
    host = HostCheck("host name", socket.gethostname())
    try:
        host.value += f" is {socket.getaddrinfo(host.value, None)[0][4][0]}"
    except OSError:
        host.state, host.advice = "warning", "it does not resolve; between nodes give addresses, and --nccl-ifname"
    return [HostCheck("interfaces", ", ".join(f"{name} {address}" for name, address in interfaces())), host]
