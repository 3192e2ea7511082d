"""Under --cpu, --smoke and --check, a tool must see GPUs, or it would start no ranks."""

from types import SimpleNamespace
from typing import Any, cast

from ..probe.importhook import ImportHook


def show_gpus(imports: ImportHook, gpus: int) -> None:
    def imitate_cuda(torch: Any) -> None:
        from ..rehearsal.cpu.machine import Cpu

        no_probe = SimpleNamespace(settings=SimpleNamespace(gpus=gpus), send=lambda _: None)
        Cpu(cast(Any, no_probe)).torch_imported(torch)

    def count_them(run: Any) -> None:
        """torch's own code still sees no GPU."""
        original = run.determine_local_world_size
        run.determine_local_world_size = lambda asked: gpus if asked in ("gpu", "auto") else original(asked)

    imports.after("torch", imitate_cuda)
    imports.after("torch.distributed.run", count_them)
