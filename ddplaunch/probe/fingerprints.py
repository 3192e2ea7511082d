"""Small stand-ins for tensors, which are cheap to make and to compare between ranks."""

import itertools
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from .cuda import plain_tensor

_MOST_TENSORS, _WIDEST, _DEEPEST = 4, 16, 3
_ELEMENTS = 4096


def digest(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def readable(value: Any) -> Any:
    """The value, if it is an ordinary dense tensor that is safe to compute on."""
    torch, tensor = sys.modules["torch"], plain_tensor(value)
    if tensor is not value or tensor is None or tensor.layout != torch.strided or tensor.is_nested:
        return None
    if torch._C._are_functorch_transforms_active() or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return None
    is_ordinary = (
        not (tensor.is_complex() or tensor.is_quantized) and tensor.numel() and tensor.untyped_storage().size()
    )
    return tensor if is_ordinary and not torch._C._get_tracing_state() else None


def some_elements(tensor: Any, most: int) -> Any:
    """Spread over its memory, as a view. For a tensor without gaps, as parameters are."""
    count = min(tensor.numel(), most)
    extent = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((count,), (extent // max(count - 1, 1),))


def tensors_in(batch: Any) -> list[Any]:
    return list(itertools.islice(_tensors_in(batch, _DEEPEST), _MOST_TENSORS))


def _tensors_in(batch: Any, depth: int) -> Iterator[Any]:
    if isinstance(batch, sys.modules["torch"].Tensor):
        yield from filter(lambda tensor: tensor is not None, [readable(batch)])
    elif depth and isinstance(batch, Mapping | list | tuple):
        content = getattr(batch, "__dict__", {}).get("data", batch)  # a UserDict, as tokenizers return
        items = (
            dict.values(content) if isinstance(content, dict) else content if isinstance(content, list | tuple) else ()
        )
        for item in itertools.islice(items, _WIDEST):
            yield from _tensors_in(item, depth - 1)


def content_of(tensor: Any) -> Any:
    """One number on the tensor's device, which depends on the order of its elements too."""
    torch, part = sys.modules["torch"], tensor.detach()
    while part.numel() > _ELEMENTS:  # as views, since flattening could copy all of it
        longest = part.shape.index(max(part.shape))
        part = part[(slice(None),) * longest + (slice(None, None, 3),)]
    values = part.reshape(-1).float().nan_to_num(0.0, 0.0, 0.0)
    return (values * torch.linspace(1, 2, len(values), dtype=values.dtype, device=values.device)).sum()
