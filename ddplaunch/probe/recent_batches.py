"""The latest batches by their indices, to find a sample that is not finite. No batch is kept alive."""

import itertools
import sys
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import ref

from ..origins import is_user_file
from ..protocol.nan_origin import BadSample
from . import stacks
from .connection import per_step
from .fingerprints import readable
from .loaders import Reading, is_subset, plain_indices, within
from .operands import measurable

_KEPT, _MOST_PARTS, _MOST_NESTED_PARTS, _DEEPEST = 32, 16, 2, 2

Path = tuple[Any, ...]  # the keys that lead to a tensor in its batch
Part = tuple[Path, "ref[Any]", Any]  # with its shape


class _Batch(NamedTuple):
    step: float  # the backward pass that it was drawn for, unless the script reads ahead
    indices: Any
    source: Reading
    parts: list[Part]


def _parts_of(batch: Any, tensor_class: Any, path: Path = ()) -> list[Part]:
    if type(batch) is tensor_class:
        return [] if batch.is_nested else [(path, ref(batch), batch.shape)]
    if len(path) == _DEEPEST:
        return []
    if isinstance(batch, (list, tuple)):
        items: Iterable[tuple[object, Any]] = enumerate(batch)
    else:
        content = getattr(batch, "__dict__", {}).get("data", batch)  # a UserDict, as tokenizers return
        items = dict.items(content) if isinstance(content, dict) else ()
    most = _MOST_NESTED_PARTS if path else _MOST_PARTS
    return [part for key, item in itertools.islice(items, most) for part in _parts_of(item, tensor_class, (*path, key))]


@per_step
def plain_parts(batch: Any, tensor_class: Any) -> list[Part] | None:
    """The same, more quickly, for what `default_collate` makes of most data sets. None for any other batch."""
    is_list = type(batch) is list
    if not (is_list or type(batch) is dict) or len(batch) > _MOST_PARTS:
        return [((), ref(batch), batch.shape)] if type(batch) is tensor_class and not batch.is_nested else None
    parts: list[Part] = []
    for entry in batch:
        item = entry if is_list else batch[entry]
        if type(item) is not tensor_class or item.is_nested:
            return None
        parts.append(((len(parts) if is_list else entry,), ref(item), item.shape))
    return parts


class RecentBatches:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.kept: deque[tuple[float, Any, Reading, list[Part]]] = deque(maxlen=_KEPT)  # plain tuples are quicker made
        self._reads_ahead = False

    def drawn(self, batch: Any, reading: Reading, indices: Any, step: int) -> None:
        torch = sys.modules["torch"]
        if not torch.is_grad_enabled():
            return
        reading.batches += 1
        if reading.batches <= 2 and self.kept:
            self._reads_ahead = reading.batches == 2 and self.kept[-1][0] == step
        self.kept.append((step, indices, reading, _parts_of(batch, torch.Tensor)))

    @property
    def _batches(self) -> list[_Batch]:
        return [_Batch(*each) for each in list(self.kept)]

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
        # Where the script reads ahead, the step's batch is among those that are still there.
        alive = [batch for batch in self._batches if any(tensor() is not None for _, tensor, _ in batch.parts)]
        for batch in alive if self._reads_ahead and stack else self._of_step(step):
            for path, reference, shape in batch.parts:
                copies = list({id(each): each for each in held if each.shape == shape}.values())
                # Several of that shape may be the batch and its results under no_grad.
                tensors = _originals(batch, path, reference()) or copies * (len(copies) == 1 and not self._reads_ahead)
                found += [sample for tensor in tensors if (sample := _examine(batch, path, tensor))]
        return max(found, key=lambda sample: sample.is_nan, default=None)


def _copies_in(value: Any) -> list[Any]:
    items = list(value.values()) if type(value) is dict else value if type(value) in (list, tuple) else [value]
    tensors = (measurable(item) for item in items[:_MOST_PARTS])
    return [tensor for tensor in tensors if tensor is not None and tensor.is_cuda and not tensor.requires_grad]


def _originals(batch: _Batch, path: Path, tensor: Any) -> list[Any]:
    dataset = batch.source.dataset() if batch.source.dataset else None
    while is_subset(dataset):
        dataset = dataset.dataset  # type: ignore[union-attr]
    if type(dataset) is sys.modules["torch.utils.data"].TensorDataset and batch.source.is_in_order and batch.indices:
        return [dataset.tensors[path[0]][_indices(batch)]]  # type: ignore[union-attr]
    tensor = readable(tensor)
    return [] if tensor is None else [tensor]


def _indices(batch: _Batch) -> list[int]:
    return within(batch.source.dataset() if batch.source.dataset else None, plain_indices(batch.indices))


def _examine(batch: _Batch, path: Path, tensor: Any) -> BadSample | None:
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
    exact = zip(indices, are_bad, strict=True) if batch.source.is_in_order and len(indices) == len(are_bad) else []
    name = "".join(f"[{each!r}]" for each in path if type(each) in (int, str))[:80]
    return BadSample(name, is_nan, [index for index, is_bad in exact if is_bad])
