"""What the driver has reported of a GPU, and whether that points at the hardware or at the program."""

from collections.abc import Sequence

from ..protocol.observations import GpuFault
from ..words import count

_MOST_SHOWN = 4
# From NVIDIA's catalogue of Xid errors.
_HARDWARE_XIDS = {
    48: "a double-bit ECC error",
    62: "an internal controller halted",
    64: "bad memory could not be remapped",
    74: "an NVLink error",
    79: "it has fallen off the bus",
    94: "a contained memory error",
    95: "an uncontained memory error",
    119: "its firmware timed out",
    120: "a firmware error",
    140: "an unrecovered ECC error",
}
_PROGRAM_XIDS = {
    13: "a kernel raised an exception",
    31: "a kernel used a bad address",
    43: "a program's fault stopped its work",
    45: "a program's work was cleaned up",
}
_RECOVERY_ACTIONS = {
    1: "a reset",
    2: "a reboot of the host",
    3: "a stop to its P2P traffic",
    4: "a reset, once its jobs have ended",
}


def is_hardware(fault: GpuFault) -> bool:
    return fault.kind != "xid" or fault.number in _HARDWARE_XIDS


def _what(fault: GpuFault) -> str:
    if fault.kind == "lost":
        return "can no longer be reached by the driver"
    if fault.kind == "ecc":
        return f"had {count(fault.number, 'uncorrected ECC error')} during this attempt"
    if fault.kind == "recovery":
        return f"needs {_RECOVERY_ACTIONS.get(fault.number, f'recovery action {fault.number}')}, says the driver"
    if fault.number in _PROGRAM_XIDS:
        return f"reported Xid {fault.number} ({_PROGRAM_XIDS[fault.number]}), which usually comes from the program"
    meaning = _HARDWARE_XIDS.get(fault.number, "see NVIDIA's list of Xid errors")
    return f"reported Xid {fault.number} ({meaning})"


def describe_faults(faults: Sequence[GpuFault]) -> list[str]:
    ordered = sorted(faults, key=lambda fault: not is_hardware(fault))
    lines = [f"GPU {fault.gpu} on {fault.host} {_what(fault)}." for fault in ordered[:_MOST_SHOWN]]
    if len(faults) > _MOST_SHOWN:
        lines.append(f"The report's JSON has {count(len(faults) - _MOST_SHOWN, 'more fault')}.")
    if any(map(is_hardware, faults)):
        lines.append("Suspect the hardware before the script: run on other GPUs, and see `nvidia-smi -q` and `dmesg`.")
    return lines
