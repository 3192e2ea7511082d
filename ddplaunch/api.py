"""The calls that a script may make."""

import math
import os
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .durations import parse_duration


def _probe() -> Any:
    # The launcher loads its own copy of the package under this name, so ranks need no install.
    return getattr(sys.modules.get("_ddplaunch.rank.bootstrap"), "probe", None)


def beat() -> None:
    """Say that this rank is making progress. From then on, its silence counts as a hang."""
    if probe := _probe():
        probe.beat()


def report(**metrics: Any) -> None:
    """Beat, and hand over numbers or tensors. A NaN `loss` stops the job; other NaN metrics only warn."""
    if probe := _probe():
        probe.report(metrics)


def phase(name: str, timeout: float | str | None = None) -> AbstractContextManager[None]:
    """Name a stretch of work and give it its own hang limit (seconds, or text such as "2h"; None is no limit).

    In a `with` statement the phase lasts for the block. Called plainly it lasts until the next phase,
    and without a timeout it lifts the limit only until the next beat or step.
    """
    limit = None if timeout is None else parse_duration(str(timeout))
    probe = _probe()
    scope: AbstractContextManager[None] = probe.phase(str(name), limit) if probe else nullcontext()
    return scope


def any_rank(flag: Any) -> bool:
    """True on every rank if `flag` is true on any. A collective: all ranks must call it together."""
    torch = sys.modules.get("torch")
    if torch is None or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return bool(flag)
    vote = torch.tensor([int(bool(flag))], dtype=torch.int32, device=_voting_device(torch))
    torch.distributed.all_reduce(vote, op=torch.distributed.ReduceOp.MAX)
    return bool(vote.item())


def all_finite(*values: Any) -> bool:
    """True on every rank if all values are finite on all ranks. A collective, like `any_rank`.

    Takes numbers, tensors, arrays, and lists or dicts of them. None, a missing loss, is not finite.
    """
    finite = not any_rank(not _is_finite(values))
    if probe := _probe():
        probe.voted(finite)
    return finite


def _is_finite(value: Any) -> bool:
    if value is None:
        return False
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return all(_is_finite(item) for item in value)
    if hasattr(value, "isfinite"):
        local = value.to_local() if hasattr(value, "to_local") else value
        return bool(local.isfinite().all())
    if hasattr(value, "__array__"):
        return bool(sys.modules["numpy"].isfinite(value).all())
    return math.isfinite(value)


def _voting_device(torch: Any) -> Any:
    device_types = [pair.split(":")[0] for pair in torch.distributed.get_backend_config().split(",")]
    if "cpu" in device_types:
        return torch.device("cpu")
    if bound := getattr(torch.distributed.group.WORLD, "bound_device_id", None):
        return bound
    index = _own_gpu(torch) if device_types[0] == "cuda" else getattr(torch, device_types[0]).current_device()
    return torch.device(device_types[0], index)


def _own_gpu(torch: Any) -> int:
    """Find this rank's GPU. Without `set_device`, GPU 0 is current on every rank, and a vote there would deadlock."""
    current, local_rank = int(torch.cuda.current_device()), int(os.environ.get("LOCAL_RANK", -1))
    if current != 0:
        return current

    def likelihood(index: int) -> tuple[bool, ...]:
        return torch.cuda.memory_reserved(index) > 0, torch._C._cuda_hasPrimaryContext(index), index == local_rank

    return max(range(torch.cuda.device_count()), key=likelihood)
