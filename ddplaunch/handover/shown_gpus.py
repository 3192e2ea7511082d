"""Under --cpu, --smoke and --check, a tool must see GPUs, or it would start no ranks."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from ..probe.importhook import ImportHook

_NVIDIA_SMI = """#!/bin/sh
for gpu in {numbers}; do
    case "$*" in
        *=count*) echo {gpus} ;;
        *=index*) echo $gpu ;;
        *) echo "GPU $gpu: CPU (ddplaunch --cpu)" ;;
    esac
done
"""


def write_nvidia_smi(folder: str, gpus: int) -> None:
    """Write an `nvidia-smi` that says enough for a shell script to count the GPUs."""
    path = Path(folder, "nvidia-smi")
    path.write_text(_NVIDIA_SMI.format(numbers=" ".join(map(str, range(gpus))), gpus=gpus))
    path.chmod(0o700)


def show_gpus(imports: ImportHook, gpus: int) -> None:
    def imitate_cuda(torch: Any) -> None:
        from ..protocol.settings import Settings
        from ..rehearsal.cpu.machine import Cpu

        no_probe = SimpleNamespace(settings=Settings("child", cpu=True, gpus=gpus, ranks=1), send=lambda _: None)
        Cpu(cast(Any, no_probe)).torch_imported(torch)

    def count_them(run: Any) -> None:
        """Answer torchrun's `--nproc-per-node gpu`, since torch's own code still sees no GPU."""
        original = run.determine_local_world_size
        run.determine_local_world_size = lambda asked: gpus if asked in ("gpu", "auto") else original(asked)

    imports.after("torch", imitate_cuda)
    imports.after("torch.distributed.run", count_them)
