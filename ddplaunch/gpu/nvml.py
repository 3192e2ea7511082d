"""What NVML says about the GPUs. It creates no CUDA context, and without a driver there are simply none."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .. import debug_log

Value = TypeVar("Value")

_UNCORRECTED, _VOLATILE = 1, 0
_RECOVERY_ACTION_FIELD = 230  # older bindings have no name for it
_MOST_EVENTS = 100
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
    index: int  # the position among the GPUs that we may use, in NVML's order, which follows the PCI bus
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
    except OSError:  # no driver
        return None
    except Exception:
        debug_log.swallowed("starting NVML")
        return None
    return pynvml


def _ask(question: Callable[[Any], Value], otherwise: Value) -> Value:
    """Ask NVML, or return `otherwise`: each question is unsupported on some GPU, driver or container."""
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
    """List the GPUs that we may use. In a cgroup that hides some, their handles cannot be had."""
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


def uncorrected_ecc_errors(uuid: str) -> int | None:
    """Count the uncorrected ECC errors since the driver was loaded."""
    errors: int | None = _about(uuid, "TotalEccErrors", None, _UNCORRECTED, _VOLATILE)
    return errors


def recovery_action(uuid: str) -> int:
    """What the driver says that the GPU needs before it is healthy again; 0 for nothing."""
    values = _about(uuid, "FieldValues", None, [_RECOVERY_ACTION_FIELD])
    return int(values[0].value.uiVal) if values and not values[0].nvmlReturn else 0


def is_lost(uuid: str) -> bool:
    def question(nvml: Any) -> bool:
        try:
            nvml.nvmlDeviceGetTotalEccErrors(nvml.nvmlDeviceGetHandleByUUID(uuid), _UNCORRECTED, _VOLATILE)
        except nvml.NVMLError as error:
            return bool(error.value == nvml.NVML_ERROR_GPU_IS_LOST)
        return False

    return _ask(question, False)


class XidEvents:
    """A subscription to one GPU's Xid errors. The driver keeps only those that happen after it has been made."""

    def __init__(self, uuid: str) -> None:
        def subscribe(nvml: Any) -> Any:
            events, handle = nvml.nvmlEventSetCreate(), nvml.nvmlDeviceGetHandleByUUID(uuid)
            nvml.nvmlDeviceRegisterEvents(handle, nvml.nvmlEventTypeXidCriticalError, events)
            return events

        self._events = _ask(subscribe, None)

    def take(self) -> list[int]:
        """Return the Xids that have happened since the last call."""
        xids: list[int] = []
        while self._events and len(xids) < _MOST_EVENTS:
            event = _ask(lambda nvml: nvml.nvmlEventSetWait(self._events, 0), None)  # it times out when there is none
            if event is None:
                break
            xids.append(int(event.eventData))
        return xids
