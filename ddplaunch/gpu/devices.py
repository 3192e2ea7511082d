"""Which GPUs the ranks will see: CUDA's and ROCm's rules for masks, and `--gpus` within them."""

import glob
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..errors import LaunchError
from ..reaper import linux
from .nvml import Gpu

CUDA_MASK, HIP_MASK, ROCR_MASK = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
_MOST_GPUS = 64


@dataclass(frozen=True)
class Device:
    entry: str  # the device's name in a mask
    gpu: Gpu | None = None  # None unless NVML can tell which GPU it is


@dataclass
class Visible:
    devices: list[Device]
    mask_variable: str = CUDA_MASK
    is_known: bool = True  # false without a driver to ask: the devices are then only what the mask claims
    changes: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def parse_mask(mask: str) -> list[str]:
    """Read a mask as CUDA does: an invalid entry ends it, a repeat voids it, and the first decides index or UUID."""
    entries: list[str] = []
    prefix = next((prefix for prefix in ("GPU-", "MIG-") if mask.startswith(prefix)), "")
    for word in mask.split(","):
        number = re.match(r"\s*\+?(\d{1,9})", word)
        entry = (word if word.startswith(prefix) else "") if prefix else str(int(number[1])) if number else ""
        if not entry:
            break
        if entry in entries:
            return []
        entries.append(entry)
    return entries


def _resolve(entry: str, gpus: Sequence[Gpu]) -> Gpu | None:
    if entry.isdigit():
        return gpus[int(entry)] if int(entry) < len(gpus) else None
    matches = [
        gpu
        for gpu in gpus
        if gpu.uuid.startswith(entry)
        or any(uuid.startswith(entry) for uuid in gpu.mig_uuids)
        or (gpu.mig_uuids and entry.startswith(f"MIG-{gpu.uuid}/"))
    ]
    return matches[0] if len(matches) == 1 else None


def count_rocm_gpus() -> int:
    nodes = glob.glob("/sys/class/kfd/kfd/topology/nodes/*/properties")
    return sum(bool(re.search(r"^simd_count [1-9]", linux.read_text(node), re.MULTILINE)) for node in nodes)


def visible_devices(environment: Mapping[str, str], gpus: Sequence[Gpu], rocm_gpus: int = 0) -> Visible:
    if not gpus and rocm_gpus:
        return _visible_rocm(environment, rocm_gpus)
    mask = environment.get(CUDA_MASK)
    if not gpus:
        return Visible([Device(entry) for entry in parse_mask(mask or "")], is_known=False)
    visible = Visible([])
    for entry in [str(gpu.index) for gpu in gpus] if mask is None else parse_mask(mask):
        if (gpu := _resolve(entry, gpus)) is None:
            break
        visible.devices.append(Device(entry, gpu))
    if mask and mask.strip() != "-1" and len(visible.devices) < len(mask.rstrip(",").split(",")):
        kept = ",".join(device.entry for device in visible.devices) or "no GPU at all"
        visible.warnings.append(f"{CUDA_MASK}={mask} has an invalid or repeated entry, so CUDA reads it as {kept}")
    return visible


def _visible_rocm(environment: Mapping[str, str], count: int) -> Visible:
    """ROCR filters first, and HIP's numbers count within what it leaves; so we write HIP's variable alone."""
    if ROCR_MASK in environment:
        words = [word.strip() for word in environment[ROCR_MASK].split(",")]
        valid = [word.startswith("GPU-") or (word.isdigit() and int(word) < count) for word in words]
        count = [*valid, False].index(False)
    variable = CUDA_MASK if CUDA_MASK in environment and HIP_MASK not in environment else HIP_MASK
    devices = []
    for entry in parse_mask(environment.get(variable, ",".join(map(str, range(count))))):
        if not entry.isdigit() or int(entry) >= count:
            break
        devices.append(Device(entry))
    return Visible(devices, variable)


def parse_selection(text: str) -> list[str]:
    """Parse the value of --gpus: `6,7`, `0-3`, `0 1`, `cuda:0`, UUIDs or their beginnings."""
    chosen: list[str] = []
    for word in re.split(r"[,\s]+", re.sub(r"(?<=\d)\s+-\s+(?=\d)", "-", text.strip(" ,[]"))):
        if numbers := re.fullmatch(r"(?:cuda:)?(\d{1,4})(?:-(\d{1,4}))?", word.lower()):
            first, last = int(numbers[1]), int(numbers[2] or numbers[1])
            if not first <= last < _MOST_GPUS:
                raise ValueError(f"{word!r} is not a rising range of GPU numbers below {_MOST_GPUS}")
            chosen += map(str, range(first, last + 1))
        elif re.fullmatch(r"(GPU|MIG)-[\w/-]+", word, re.IGNORECASE):
            chosen.append(re.sub(r"gpu-|mig-", lambda found: found[0].upper(), word.lower()))
        else:
            raise ValueError(f"{word[:40]!r} is not a GPU number, range or UUID; write it like 6,7 or 0-3")
    if len(set(chosen)) < len(chosen):
        raise ValueError("it names a GPU twice")
    return chosen


def select(visible: Visible, chosen: Sequence[str], environment: Mapping[str, str]) -> Visible:
    """Numbers count within the inherited mask, as `cuda:N` does. Nothing outside that mask can be chosen."""
    inherited = environment.get(visible.mask_variable)
    result = Visible([], visible.mask_variable, visible.is_known, warnings=list(visible.warnings))
    if not visible.is_known and inherited is None:
        result.devices = [Device(entry) for entry in chosen]
        result.warnings.append("no GPU driver was found, so --gpus is passed on unchecked")
    else:
        entries = [device.entry for device in visible.devices]
        numbers = [entry for entry in chosen if entry.isdigit()]
        # With 4,5,6,7 inherited, 6,7 cannot be positions, and can mean only one thing.
        by_name = any(int(number) >= len(entries) for number in numbers) and set(numbers) <= set(entries)
        result.devices = [_pick(visible, entry, by_name, inherited) for entry in chosen]
        if len(set(result.devices)) < len(result.devices):
            raise LaunchError("--gpus names a GPU twice")
        if not by_name and set(numbers) <= set(entries) and any(entries[int(n)] != n for n in numbers):
            picked = ",".join(device.entry for device in result.devices)
            result.warnings.append(f"--gpus counts within {visible.mask_variable}={inherited}, and so selects {picked}")
    result.changes[visible.mask_variable] = ",".join(device.entry for device in result.devices)
    mixed = len({device.gpu.name for device in visible.devices if device.gpu}) > 1
    if inherited is None and mixed:  # CUDA would put the fastest first, and the user goes by nvidia-smi
        result.changes["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    if any(not device.entry.isdigit() for device in result.devices):  # CUDA does not take a mixed list
        names = [
            device.gpu.uuid if device.gpu and device.entry.isdigit() else device.entry for device in result.devices
        ]
        result.changes[visible.mask_variable] = ",".join(names)
    return result


def _pick(visible: Visible, entry: str, by_name: bool, inherited: str | None) -> Device:
    if entry.isdigit() and not by_name:
        matches = visible.devices[int(entry) : int(entry) + 1]
    else:
        matches = [device for device in visible.devices if _answers_to(device, entry)]
    if len(matches) == 1:
        is_slice = entry.startswith("MIG-") and not matches[0].entry.startswith("MIG-")
        return Device(entry, matches[0].gpu) if is_slice else matches[0]
    within = f" in {visible.mask_variable}={inherited}" if inherited is not None else ""
    problem = "matches several" if matches else "is not one"
    raise LaunchError(f"--gpus: {entry} {problem} of the {len(visible.devices)} visible GPUs{within}")


def _answers_to(device: Device, name: str) -> bool:
    if name.isdigit():
        return device.entry == name
    is_whole = not device.entry.startswith("MIG-")
    return device.entry.startswith(name) or bool(is_whole and device.gpu and _resolve(name, [device.gpu]))


def is_mig(visible: Visible) -> bool:
    return any(device.gpu and device.gpu.mig_uuids for device in visible.devices)


def known_uuids(visible: Visible, environment: Mapping[str, str], gpus: Sequence[Gpu]) -> tuple[str, ...]:
    """Return the UUIDs in CUDA's order, or none if that is unknown, as with unlike GPUs that CUDA sorts by speed."""
    order = {**environment, **visible.changes}.get("CUDA_DEVICE_ORDER")
    by_speed = len({gpu.name for gpu in gpus}) > 1 and order != "PCI_BUS_ID"
    if is_mig(visible) or (by_speed and any(device.entry.isdigit() for device in visible.devices)):
        return ()
    return tuple(device.gpu.uuid for device in visible.devices if device.gpu)
