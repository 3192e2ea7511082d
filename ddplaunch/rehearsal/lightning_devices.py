"""Fits Lightning's `devices` to `--check`, which runs a script on fewer ranks than it is meant for."""

from typing import Any

from ..probe.patching import Hook
from .arguments import changing

_CLASSES = (
    "lightning.pytorch.trainer.trainer:Trainer",
    "pytorch_lightning.trainer.trainer:Trainer",
    "lightning.fabric.fabric:Fabric",
)


def devices_for(asked: Any, ranks: int, real_ranks: int) -> Any:
    """A number that would not fit the user's own `--nproc` stays, so that the check fails as the real job would."""
    number = len(asked) if hasattr(asked, "__len__") and not isinstance(asked, str) else asked
    if not str(number).isdigit():  # a value such as "auto" asks for all visible devices
        return ranks
    is_our_choice = ranks == 1 != real_ranks  # the run on one rank, which follows one that has passed
    return ranks if is_our_choice or (int(number) > 1 and real_ranks in (0, int(number))) else asked


def hooks(ranks: int, real_ranks: int) -> list[Hook]:
    fitted = changing(devices=lambda asked: devices_for(asked, ranks, real_ranks))
    purpose = "`devices` is the check's number of ranks"
    return [Hook(f"{name}.__init__", "--check", purpose, wrap=fitted, is_optional=True) for name in _CLASSES]
