"""Finds the sample that is not finite among the latest batches."""

import sys
from typing import Any

from ...origins import is_user_file
from ...probe import stacks
from ...probe.loaders import Batch, Loaders, is_subset, plain_indices, within
from ...probe.tensors.gate import float_tensor, readable_one
from ...probe.tensors.nested import Keys
from ...protocol.nan_origin import BadSample

_MOST_PARTS = 16


def _of_step(loaders: Loaders, step: int) -> list[Batch]:
    return [] if loaders.reads_ahead else [batch for batch in list(loaders.recent) if batch.step == step][-1:]


def indices_of(loaders: Loaders, step: int) -> list[int]:
    return [index for batch in _of_step(loaders, step) for index in _indices(batch)]


def bad_sample(loaders: Loaders, step: int, stack: stacks.LiveStack) -> BadSample | None:
    """`stack` is the script's while it is still in that step, and may hold the batch's copy on a GPU."""
    own = [frame for frame, _ in stack if is_user_file(frame.f_code.co_filename)][-3:]
    held = [tensor for frame in own for value in stacks.variables_of(frame).values() for tensor in _copies_in(value)]
    found = []
    # Where the script reads ahead, the step's batch is among those that are still there.
    alive = [batch for batch in list(loaders.recent) if any(tensor() is not None for _, tensor, _ in batch.parts)]
    batches = alive if loaders.reads_ahead and stack else _of_step(loaders, step)
    for batch in batches:
        for keys, reference, shape in batch.parts:
            tensors = _originals(batch, keys, reference())
            copies = list({id(copy): copy for copy in held if copy.shape == shape}.values())
            if not (tensors or loaders.reads_ahead) and len(copies) == 1:  # several may be results under no_grad
                tensors = copies
            found += [sample for tensor in tensors if (sample := _examine(batch, keys, tensor))]
    return max(found, key=lambda sample: sample.is_nan, default=None)


def _copies_in(value: Any) -> list[Any]:
    items = list(value.values()) if type(value) is dict else value if type(value) in (list, tuple) else [value]
    tensors = (float_tensor(item) for item in items[:_MOST_PARTS])
    return [tensor for tensor in tensors if tensor is not None and tensor.is_cuda and not tensor.requires_grad]


def _originals(batch: Batch, keys: Keys, tensor: Any) -> list[Any]:
    dataset = batch.epoch.dataset() if batch.epoch.dataset else None
    while is_subset(dataset):
        dataset = dataset.dataset  # type: ignore[union-attr]
    if type(dataset) is sys.modules["torch.utils.data"].TensorDataset and batch.epoch.has_known_rows and batch.indices:
        return [dataset.tensors[keys[0]][_indices(batch)]]  # type: ignore[union-attr]
    tensor = readable_one(tensor)
    return [] if tensor is None else [tensor]


def _indices(batch: Batch) -> list[int]:
    return within(batch.epoch.dataset() if batch.epoch.dataset else None, plain_indices(batch.indices))


def _examine(batch: Batch, keys: Keys, tensor: Any) -> BadSample | None:
    if float_tensor(tensor) is None or not tensor.ndim:
        return None
    rows = tensor.detach().reshape(len(tensor), -1)
    lows, highs = rows.amin(1), rows.amax(1)
    is_nan = bool(highs.isnan().any())
    are_bad = (highs.isnan() if is_nan else lows.isinf() | highs.isinf()).tolist()
    is_a_mask = not is_nan and (all(are_bad) or (tensor.ndim > 1 and not highs.max() > 0))
    if not any(are_bad) or is_a_mask:
        return None
    indices = _indices(batch)
    exact = zip(indices, are_bad, strict=True) if batch.epoch.has_known_rows and len(indices) == len(are_bad) else []
    name = "".join(f"[{key!r}]" for key in keys if type(key) in (int, str))[:80]
    return BadSample(name, is_nan, [index for index, is_bad in exact if is_bad])
