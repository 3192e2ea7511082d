"""The latest batches by their indices, to find a sample that is not finite. No batch is kept alive."""

import sys
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..origins import is_user_file
from ..protocol.nan_origin import BadSample
from . import stacks
from .fingerprints import readable
from .loaders import is_subset, plain_indices, within
from .operands import measurable

_KEPT, _MOST_PARTS = 32, 16


class _Part(NamedTuple):
    key: object
    tensor: "weakref.ref[Any]"
    shape: Any


class _Batch(NamedTuple):
    step: int  # the backward pass that it was drawn for, unless the script reads ahead
    indices: Any
    parts: list[_Part]
    dataset: "weakref.ref[Any] | None"
    is_in_order: bool  # its rows are its indices


def _parts_of(batch: Any) -> Iterator[_Part]:
    tensor_class = sys.modules["torch"].Tensor
    content = vars(batch).get("data") if isinstance(batch, Mapping) and not isinstance(batch, dict) else batch
    items: Any = (
        dict.items(content)
        if isinstance(content, dict)
        else enumerate(content)
        if isinstance(content, list | tuple)
        else [(None, content)]
    )
    for _, (key, item) in zip(range(_MOST_PARTS), items, strict=False):
        if type(item) is tensor_class and item.is_floating_point() and not item.is_nested:
            yield _Part(key, weakref.ref(item), item.shape)


class RecentBatches:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._batches: deque[_Batch] = deque(maxlen=_KEPT)
        self._reads_ahead = False

    def drawn(self, batch: Any, iterator: Any, indices: Any, step: int) -> None:
        if not sys.modules["torch"].is_grad_enabled():
            return
        dataset, data = iterator._dataset, sys.modules["torch.utils.data"]
        if iterator._num_yielded <= 2 and self._batches:
            self._reads_ahead = iterator._num_yielded == 2 and self._batches[-1].step == step
        reference = weakref.ref(dataset) if isinstance(dataset, data.Dataset) else None
        is_in_order = iterator._collate_fn is data.default_collate
        self._batches.append(_Batch(step, indices, list(_parts_of(batch)), reference, is_in_order))

    def _of_step(self, step: int) -> list[_Batch]:
        return [] if self._reads_ahead else [batch for batch in self._batches if batch.step == step][-1:]

    def indices_of(self, step: int) -> list[int]:
        return [index for batch in self._of_step(step) for index in _indices(batch)]

    def bad_sample(self, step: int, stack: stacks.LiveStack) -> BadSample | None:
        """`stack` is the script's while it is still in that step, and may hold the batch's copy on a GPU."""
        own = [frame for frame, _ in stack if is_user_file(frame.f_code.co_filename)][-3:]
        held = [
            tensor for frame in own for value in stacks.variables_of(frame).values() for tensor in _copies_in(value)
        ]
        found = []
        # Where the script reads ahead, the step's batch is the oldest that is still there.
        alive = [batch for batch in self._batches if any(part.tensor() is not None for part in batch.parts)]
        for batch in alive[:1] if self._reads_ahead and stack and len(alive) == 2 else self._of_step(step):
            for part in batch.parts:
                tensors = _originals(batch, part) or list(
                    {id(each): each for each in held if each.shape == part.shape}.values()
                )
                # Several of that shape may be the batch and its results under no_grad.
                found += [
                    sample for tensor in tensors[:1] * (len(tensors) == 1) if (sample := _examine(batch, part, tensor))
                ]
        return max(found, key=lambda sample: sample.is_nan, default=None)


def _copies_in(value: Any) -> list[Any]:
    items = list(value.values()) if type(value) is dict else value if type(value) in (list, tuple) else [value]
    tensors = (measurable(item) for item in items[:_MOST_PARTS])
    return [tensor for tensor in tensors if tensor is not None and tensor.is_cuda and not tensor.requires_grad]


def _originals(batch: _Batch, part: _Part) -> list[Any]:
    dataset = batch.dataset() if batch.dataset else None
    while is_subset(dataset):
        dataset = dataset.dataset  # type: ignore[union-attr]
    if type(dataset) is sys.modules["torch.utils.data"].TensorDataset and batch.is_in_order and batch.indices:
        return [dataset.tensors[part.key][_indices(batch)]]  # type: ignore[union-attr]
    tensor = readable(part.tensor())
    return [] if tensor is None else [tensor]


def _indices(batch: _Batch) -> list[int]:
    return within(batch.dataset() if batch.dataset else None, plain_indices(batch.indices))


def _examine(batch: _Batch, part: _Part, tensor: Any) -> BadSample | None:
    if measurable(tensor) is None or not tensor.ndim:
        return None
    rows = tensor.detach().reshape(len(tensor), -1)
    lows, highs = rows.amin(1), rows.amax(1)
    is_nan = bool(highs.isnan().any())
    are_bad = (highs.isnan() if is_nan else lows.isinf() | highs.isinf()).tolist()
    is_a_mask = not is_nan and (all(are_bad) or (tensor.ndim > 1 and not highs.max() > 0))
    if not any(are_bad) or is_a_mask:
        return None
    indices = _indices(batch)
    exact = zip(indices, are_bad, strict=True) if batch.is_in_order and len(indices) == len(are_bad) else []
    name = "" if part.key is None else f"[{part.key!r}]"[:60] if type(part.key) in (int, str) else ""
    return BadSample(name, is_nan, [index for index, is_bad in exact if is_bad])
