"""Small summaries of tensors, computed on their device. The gate calls these with tensors that it has admitted."""

import math
import sys
import zlib
from typing import Any

_ELEMENTS_OF_A_BATCH, _ELEMENTS_OF_A_PARAMETER = 4096, 16
_BUCKETS = 8

# ---- Of one tensor


def holds_floats(tensor: Any) -> bool:
    """Whether its type can hold NaN and be computed with, which the 8-bit floats cannot."""
    return bool(tensor.is_floating_point() and tensor.element_size() > 1)


def is_not_finite(tensor: Any) -> Any:
    low, high = tensor.amin(), tensor.amax()  # unlike isfinite, these need no copy
    return ((low - low) * high).isnan()  # inf - inf and 0 * inf are both NaN


def rough_total(tensor: Any) -> Any:
    """The quickest look: this sum is finite only if all elements are. It may overflow though, above all in float16."""
    return tensor.sum()


def has_a_finite_value(tensor: Any) -> Any:
    return tensor.isfinite().any()


def total(tensor: Any) -> Any:
    return tensor.sum(dtype=sys.modules["torch"].float32)


def alias(tensor: Any) -> Any:
    """Return a view of the tensor without its graph. This queues nothing on a GPU, so it is safe in a capture."""
    return tensor.detach()


# ---- Of several tensors on one device


def largest(tensors: list[Any]) -> list[Any]:
    """For each tensor of floats, one number that is NaN if any element is."""
    return [tensor.amax() for tensor in tensors if holds_floats(tensor)]


def contents(tensors: list[Any]) -> list[Any]:
    """For each tensor, one number that depends on the order of its elements too."""
    numbers = []
    for part in tensors:
        while part.numel() > _ELEMENTS_OF_A_BATCH:  # thinned as a view, since flattening could copy all of it
            longest = part.shape.index(max(part.shape))
            part = part[(slice(None),) * longest + (slice(None, None, 3),)]
        values = part.reshape(-1).float().nan_to_num(0.0, 0.0, 0.0)
        weights = sys.modules["torch"].linspace(1, 2, len(values), dtype=values.dtype, device=values.device)
        numbers.append((values * weights).sum())
    return numbers


def bucket_sums(parameters: list[Any]) -> list[Any]:
    """A sum and a norm for each of a few buckets, from a few elements of each parameter.

    The sum has uneven weights: a plain one never changes for a layer before a softmax, whose gradients add up to 0.
    """
    size, numbers = math.ceil(len(parameters) / _BUCKETS), []
    for start in range(0, len(parameters), size):
        elements = sys.modules["torch"].cat(list(map(_some_elements, parameters[start : start + size]))).float()
        weights = sys.modules["torch"].arange(len(elements), dtype=elements.dtype, device=elements.device).cos()
        numbers += [(elements * weights).sum(), (elements * elements).sum().sqrt()]
    return numbers


def _some_elements(parameter: Any) -> Any:
    """Return a view of a few elements spread over the parameter's memory, which has no gaps."""
    count = min(parameter.numel(), _ELEMENTS_OF_A_PARAMETER)
    extent = sum((size - 1) * stride for size, stride in zip(parameter.shape, parameter.stride(), strict=True))
    return parameter.as_strided((count,), (extent // max(count - 1, 1),))


def digest(value: object) -> int:
    """A hash of numbers that have arrived, which is the same on every rank."""
    return zlib.crc32(repr(value).encode())
