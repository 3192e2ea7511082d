"""`--cpu`: SyncBatchNorm, which torch has only for GPUs."""

import functools
import sys
from collections.abc import Callable
from typing import Any


@functools.cache
def _sum_over_ranks() -> Any:
    class SumOverRanks(sys.modules["torch"].autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, tensor: Any, group: Any) -> Any:
            context.group, total = group, tensor.clone()
            group.allreduce([total]).wait()  # past our hooks, since it is not the script's own collective
            return total

        @staticmethod
        def backward(context: Any, gradient: Any) -> Any:
            return SumOverRanks.apply(gradient, context.group), None

    return SumOverRanks.apply


def _normalise(module: Any, batch: Any, group: Any) -> Any:
    torch, shape = sys.modules["torch"], [1, -1, *[1] * (batch.dim() - 2)]
    others, values = [0, *range(2, batch.dim())], batch.float()
    count = torch.full((batch.shape[1],), batch.numel() / batch.shape[1], dtype=torch.float64)
    own = [values.sum(others, dtype=torch.float64), values.square().sum(others, dtype=torch.float64), count]
    total, squares, count = _sum_over_ranks()(torch.stack(own), group)
    mean = total / count
    variance = (squares / count - mean.square()).clamp_min(0)
    if module.track_running_stats:
        with torch.no_grad():
            module.num_batches_tracked += 1
            share = 1 / module.num_batches_tracked.item() if module.momentum is None else module.momentum
            for kept, new in ((module.running_mean, mean), (module.running_var, variance * count / (count - 1))):
                kept.lerp_(new.to(kept.dtype), share)
    result = (values - mean.float().view(shape)) * (variance + module.eps).rsqrt().float().view(shape)
    return (result * module.weight.view(shape) + module.bias.view(shape) if module.affine else result).to(batch.dtype)


def over_all_ranks(original: Callable[..., Any], *_: object) -> Callable[..., Any]:
    @functools.wraps(original)
    def forward(module: Any, input: Any) -> Any:
        distributed = sys.modules["torch.distributed"]
        group = module.process_group or distributed.group.WORLD
        if module.training and distributed.is_initialized() and distributed.get_world_size(group) > 1:
            return _normalise(module, input, group)
        return original(module, input)

    return forward


def left_out(*_: object) -> Callable[..., None]:
    return lambda *_: None
