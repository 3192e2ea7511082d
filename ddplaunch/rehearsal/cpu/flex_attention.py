"""`--cpu`: FlexAttention, which has no backward pass on the CPU, as plain attention over all scores."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any


def _attend(query: Any, key: Any, value: Any, given: dict[str, Any]) -> Any:
    """The script's functions are written for one score at a time. Broadcasting gives them all at once."""
    torch = sys.modules["torch"]
    if given.get("enable_gqa"):
        key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1) for tensor in (key, value))
    scores = (query @ key.mT).float() * (given.get("scale") or query.shape[-1] ** -0.5)
    indices = [torch.arange(size).view(-1, *[1] * (3 - at)) for at, size in enumerate(scores.shape)]
    if score_mod := given.get("score_mod"):
        scores = score_mod(scores, *indices)
    if given.get("block_mask") is not None:
        scores = scores.masked_fill(~given["block_mask"].mask_mod(*indices), -torch.inf)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    result = weights.to(value.dtype) @ value
    if (wanted := given.get("return_aux")) is not None:
        lse, most = scores.logsumexp(-1) if wanted.lse else None, scores.amax(-1) if wanted.max_scores else None
        return result, sys.modules["torch.nn.attention.flex_attention"].AuxOutput(lse, most)
    return (result, scores.logsumexp(-1)) if given.get("return_lse") else result


def over_all_scores(original: Callable[..., Any], *_: object) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def flex_attention(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        try:
            return _attend(given["query"], given["key"], given["value"], given)
        except (RuntimeError, IndexError, TypeError):
            pass  # torch then names the script's mistake, or the limit of the CPU
        return original(*args, **kwargs)

    return flex_attention
