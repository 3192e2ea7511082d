"""Deals the recorded samples out again. They are what the data set gave, before the script's `collate_fn`."""

import itertools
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


def _sorted_by_length(batches: list[list[Any]]) -> list[list[Any]]:
    """Sort the samples of all these batches, and cut them into batches of the same sizes again."""
    samples = iter(sorted(itertools.chain(*batches), key=_by_length))
    return [list(itertools.islice(samples, len(batch))) for batch in batches]


def deal(how: Deal, draws: list[list[list[Any]]], rank: int) -> list[list[Any]]:
    """Return a rank's samples for each draw of an update. Each of `draws` has the batches of both recorded ranks."""
    if how == "all":
        return [[*first, *second] for first, second in draws]
    if how == "all_reordered":  # every row has new neighbours, and a new one opposite
        return [rows[1::2] + rows[::2][::-1] for rows in deal("all", draws, rank)]
    if how == "first":
        return [first for first, _ in draws]
    if how == "by_length":
        return [_sorted_by_length(draw)[rank] for draw in draws]
    return _sorted_by_length([batch for draw in draws for batch in draw])[rank::2]
