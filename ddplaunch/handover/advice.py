"""For each way in which training can get past us: what was seen, and the command that works."""

import os
import shlex
from collections.abc import Sequence

from ..masking import mask_command


def shown(words: Sequence[str]) -> str:
    return shlex.join(mask_command(list(words)))


def about_training(program: Sequence[str], world: int, *, is_worker: bool = False) -> tuple[str, str]:
    name = os.path.basename(program[1] if program[0] == "-m" else program[0])
    where = "in ranks that no launcher of torch's has started" if world > 1 or is_worker else "in one process"
    command = f"ddplaunch --nproc {1 if is_worker else world} {shown(program)}"
    return f"{name} trains {where}, unwatched", f"To have it watched, run:  {command}"


def about_hidden_launcher(launcher: Sequence[str]) -> tuple[str, str]:
    if len(launcher) > 1 and os.path.basename(launcher[1]) in ("torchrun", "accelerate"):
        launcher = [os.path.basename(launcher[1]), *launcher[2:]]
    return (
        "a launcher has started its ranks without ddplaunch, so they are unwatched",
        "Its Python must find ddplaunch's entry in PYTHONPATH: write PYTHONPATH=yours:$PYTHONPATH, leave out -I, -E "
        f"and `env -i`, and have no sitecustomize.py there. Or run it directly:  ddplaunch {shown(launcher)}",
    )


NO_LAUNCH = (
    "the command has handed over no ranks, so it ran unwatched",
    "Ranks are taken over from torchrun, accelerate and DeepSpeed, on this machine. If the command is meant for each "
    "rank, write:  ddplaunch --nproc N --no-python COMMAND",
)
