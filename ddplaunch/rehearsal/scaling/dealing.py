"""Deals the recorded samples out again. They are what the data set gave, before the script's `collate_fn`."""

import sys
from collections.abc import Mapping
from typing import Any

from .records import Deal

_PADDING = (0, -1, -100)


def _length_and_labels(sample: Any, labels: list[float], depth: int = 4) -> int:
    torch = sys.modules["torch"]
    if type(sample).__name__ == "ndarray" and sample.dtype.kind in "biuf":
        sample = torch.tensor(sample)
    if isinstance(sample, list) and sample and all(type(element) is int for element in sample):
        sample = torch.tensor(sample)
    if isinstance(sample, torch.Tensor) and sample.dim():
        return int(torch.stack([sample != padding for padding in _PADDING]).all(0).sum())
    if isinstance(sample, torch.Tensor | int | float):
        labels.append(float(sample))
    elif isinstance(sample, str | bytes):
        return len(sample)
    elif isinstance(sample, Mapping | list | tuple) and depth:
        parts = sample.values() if isinstance(sample, Mapping) else sample
        return sum(_length_and_labels(part, labels, depth - 1) for part in parts)
    return 0


def _by_length(sample: Any) -> tuple[int, list[float]]:
    """Return a sample's sort key: its elements that are not padding, and then its labels."""
    labels: list[float] = []
    return _length_and_labels(sample, labels), labels


def deal(how: Deal, batches: list[list[list[Any]]], at: int, rank: int) -> list[Any]:
    """Return a rank's samples for draw `at`. `batches` has each recorded rank's batch for each draw of an update."""
    everything = [sample for batch in batches[at] for sample in batch]
    if how == "all":
        return everything
    if how == "all_reordered":
        return everything[1::2] + everything[::2][::-1]  # every row has new neighbours, and a new one opposite
    if how == "first":
        return batches[at][0]
    draws = batches if how == "by_length_in_update" else [batches[at]]
    flat = [batch for draw in draws for batch in draw]
    position = rank + (at * len(batches[at]) if how == "by_length_in_update" else 0)
    start = sum(map(len, flat[:position]))
    return sorted((sample for batch in flat for sample in batch), key=_by_length)[start : start + len(flat[position])]
