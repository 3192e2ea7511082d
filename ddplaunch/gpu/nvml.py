"""What NVML says about the GPUs. It creates no CUDA context, and without a driver there are simply none."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

Value = TypeVar("Value")

_LINKS = {
    0: "same board",
    10: "one switch",
    20: "several switches",
    30: "host bridge",
    40: "same CPU",
    50: "across CPUs",
}


@dataclass(frozen=True)
class Gpu:
    index: int  # NVML's, which follows the PCI bus
    uuid: str
    name: str = ""
    bus_id: str = ""
    mig_uuids: tuple[str, ...] = ()


@dataclass
class Usage:
    total: int = 0
    used: int = 0
    busy_percent: int | None = None
    # Bytes by pid. The pids may be another namespace's: they are for comparing, and never to be signalled.
    processes: dict[int, int] = field(default_factory=dict)


@functools.cache
def _nvml() -> Any:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")  # a cheaper way to fail than importing the binding
        import pynvml

        pynvml.nvmlInit()
    except Exception:
        return None
    return pynvml


def _ask(question: Callable[[Any], Value], otherwise: Value) -> Value:
    """Each question is unsupported on some GPU, driver or container."""
    nvml = _nvml()
    if nvml is None:
        return otherwise
    try:
        return question(nvml)
    except nvml.NVMLError:
        return otherwise


def _about(gpu: int | str, function: str, otherwise: Any, *arguments: Any) -> Any:
    def question(nvml: Any) -> Any:
        handle = nvml.nvmlDeviceGetHandleByIndex(gpu) if isinstance(gpu, int) else nvml.nvmlDeviceGetHandleByUUID(gpu)
        return getattr(nvml, f"nvmlDeviceGet{function}")(handle, *arguments)

    return _ask(question, otherwise)


def driver_version() -> str:
    return _ask(lambda nvml: str(nvml.nvmlSystemGetDriverVersion()), "")


@functools.cache
def gpus() -> list[Gpu]:
    """Those that we may use: in a cgroup that hides some, their handles cannot be had."""
    found: list[Gpu] = []
    for index in range(_ask(lambda nvml: int(nvml.nvmlDeviceGetCount()), 0)):
        if uuid := _about(index, "UUID", ""):
            bus_id = getattr(_about(index, "PciInfo", None), "busId", "")
            found.append(Gpu(len(found), uuid, _about(index, "Name", ""), bus_id, _mig_uuids(index)))
    return found


def _mig_uuids(index: int) -> tuple[str, ...]:
    if not _about(index, "MigMode", [0])[0]:
        return ()
    slots = range(_about(index, "MaxMigDeviceCount", 0))
    handles = [handle for slot in slots if (handle := _about(index, "MigDeviceHandleByIndex", None, slot))]
    return tuple(_ask(lambda nvml: [str(nvml.nvmlDeviceGetUUID(handle)) for handle in handles], []))


def usage(uuid: str) -> Usage:
    memory, rates = _about(uuid, "MemoryInfo", None), _about(uuid, "UtilizationRates", None)
    processes = {process.pid: process.usedGpuMemory or 0 for process in _about(uuid, "ComputeRunningProcesses", [])}
    return Usage(getattr(memory, "total", 0), getattr(memory, "used", 0), getattr(rates, "gpu", None), processes)


def link(first: Gpu, second: Gpu) -> str:
    """How two GPUs are joined, and what the driver claims of P2P between them."""
    other = _ask(lambda nvml: nvml.nvmlDeviceGetHandleByUUID(second.uuid), None)
    if _about(first.uuid, "P2PStatus", None, other, 2) == 0:
        return "NVLink"
    path = _LINKS.get(_about(first.uuid, "TopologyCommonAncestor", -1, other), "unknown path")
    return f"PCIe, {path}, P2P {'claimed' if _about(first.uuid, 'P2PStatus', None, other, 0) == 0 else 'not offered'}"
