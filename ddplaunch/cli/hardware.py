"""From the GPU and NCCL flags to a number of ranks, their devices, and changes to their environment."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..errors import LaunchError
from ..gpu import devices, nccl, numa, nvml
from ..gpu.devices import Visible
from ..job.ranks import WITHOUT_COMPILER
from ..job.spec import MOST_RANKS, Devices
from ..words import count

_P2P_TEST_DEADLINE = 20.0


def find_visible(selection: list[str] | None, *, virtual_local_rank: bool = False) -> Visible:
    visible = devices.visible_devices(os.environ, nvml.gpus(), devices.count_rocm_gpus())
    # With no driver to ask, torchrun's rule holds: HIP's mask beats CUDA's.
    if virtual_local_rank and not visible.is_known and (mask := os.environ.get(devices.HIP_MASK)):
        claimed = [devices.Device(entry) for entry in devices.parse_mask(mask)]
        visible = Visible(claimed, devices.HIP_MASK, is_known=False)
    return devices.select(visible, selection, os.environ) if selection else visible


def no_gpus() -> Visible:
    """Hide the GPUs for --cpu, and turn compiling off: it would need a C++ compiler, and test no GPU code."""
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    return replace(devices.visible_devices(hidden, [], 0), changes=hidden | WITHOUT_COMPILER)


def count_ranks(flags: Mapping[str, Any], visible: Visible, warnings: list[str]) -> int:
    asked = flags["nproc"]
    gpus = len(visible.devices) if visible.is_known or flags["gpus"] else 0
    if devices.is_mig(visible) and gpus > 1 and not flags["virtual_local_rank"]:
        warnings.append("CUDA gives a process only one MIG instance; for a rank on each, add --virtual-local-rank")
        gpus = 1
    if asked == "gpu" and not gpus:
        raise LaunchError("--nproc gpu: no GPU is visible")
    if isinstance(asked, int):
        if asked > gpus > 0:
            warnings.append(f"{asked} ranks, but only {count(gpus, 'visible GPU')}; NCCL needs one for each rank")
        return asked
    cpus = min(len(os.sched_getaffinity(0)), MOST_RANKS)
    return cpus if asked == "cpu" else gpus or (cpus if asked == "auto" else 1)


def devices_from(flags: Mapping[str, Any], visible: Visible, nproc: int) -> Devices:
    is_masked = visible.is_known or visible.mask_variable in os.environ or visible.changes
    if flags["virtual_local_rank"] and is_masked and nproc > len(visible.devices):
        raise LaunchError(
            f"--virtual-local-rank needs a GPU for each of {nproc} ranks, and {len(visible.devices)} are visible"
        )
    cpus: tuple[tuple[int, ...], ...] = ()
    if mode := flags["numa_binding"]:
        bus_ids = [device.gpu.bus_id for device in visible.devices if device.gpu]
        if len(bus_ids) < nproc:
            raise LaunchError(
                f"--numa-binding needs an NVIDIA GPU for each of {nproc} ranks, and {len(bus_ids)} are visible"
            )
        cpus = numa.bindings(mode, bus_ids, os.sched_getaffinity(0))
    entries = tuple(device.entry for device in visible.devices)
    uuids = devices.known_uuids(visible, os.environ, nvml.gpus())
    return Devices(entries, uuids, visible.mask_variable, flags["virtual_local_rank"], flags["set_device"], cpus)


def environment_from(flags: Mapping[str, Any], visible: Visible, warnings: list[str]) -> dict[str, str | None]:
    settings: list[tuple[str, str | None]] = [*flags["nccl"], *(flags["nccl_ifname"] or {}).items()]
    settings += [(f"NCCL_{name.upper()}_DISABLE", "1") for name in ("p2p", "ib", "shm") if flags[f"nccl_{name}_off"]]
    settings += [
        (f"NCCL_{name.upper()}", flags[f"nccl_{name}"]) for name in ("p2p_level", "debug") if flags[f"nccl_{name}"]
    ]
    if flags["nccl_p2p"]:
        settings.append(("NCCL_P2P_DISABLE", "1" if flags["nccl_p2p"] == "off" else "0"))  # unset, nccl.conf decides
    try:
        changes = nccl.combine(settings)
    except ValueError as problem:
        raise LaunchError(str(problem)) from None
    warnings += visible.warnings + nccl.unknown_names(changes) + nccl.inherited_warnings(os.environ, changes)
    if visible.is_known and visible.devices:
        from ..gpu.host import shared_memory

        if (shm := shared_memory()).advice:
            warnings.append(f"/dev/shm has only {shm.value}: {shm.advice}")
    return changes | dict(visible.changes)


def try_p2p(visible: Visible, nproc: int, python: str, changes: dict[str, str | None], warnings: list[str]) -> None:
    """Test P2P for `--nccl-p2p auto`, and put the resulting NCCL_P2P_DISABLE into `changes`."""
    from ..gpu.doctor import transport_for
    from ..gpu.trials import choose_p2p

    backend, most = transport_for(visible)
    if (ranks := min(nproc, most)) > 1:
        print(f"ddplaunch: testing P2P on {ranks} {backend} ranks", file=sys.stderr)
        turn_off, remark = choose_p2p(backend, ranks, python, changes, _P2P_TEST_DEADLINE)
        changes["NCCL_P2P_DISABLE"] = "1" if turn_off else "0"
        warnings += filter(None, [remark])
