"""When weights are sampled, how, and which samples are kept."""

import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ...probe.tensors import measures
from ...probe.tensors.gate import Gate
from .records import WeightSample

MOST_TENSORS = 128  # the most tensors in a scheduled sample
LONGEST_GAP = 2048  # the most updates between two samples
_MOST_SAMPLES, _MOST_LATE_SAMPLES = 12, 2


def sampled_updates() -> Iterator[int]:
    """Yield the updates after which to sample: 1, 2, 4, 8, 12, 16, 24, 32, 48 and so on."""
    update = 1
    while True:
        yield update
        update += update if update < 8 else min(1 << (update.bit_length() - 2), LONGEST_GAP)


def measure_weights(
    gate: Gate, parameters: Collection[Any], sample: WeightSample, receiver: Callable[[WeightSample], None]
) -> None:
    """Fill the sample in, and give it to the receiver. On a GPU that happens later."""
    # A few steps of the coarsest type: equal updates may round differently on different devices.
    coarsest = max(sys.modules["torch"].finfo(kind).eps for kind in {parameter.dtype for parameter in parameters})
    precision = max(min(16 * coarsest, 0.004), 1e-6)

    def arrived(numbers: list[float]) -> None:
        sample.sums, sample.rounding = numbers[::2], [float(f"{norm * precision:.2g}") for norm in numbers[1::2]]
        receiver(sample)

    gate.measure(measures.bucket_sums, parameters, arrived)


def add_sample(samples: list[WeightSample], new: WeightSample) -> list[WeightSample]:
    """Add a sample, keeping only the first two and the latest ones."""
    kept = [sample for sample in samples if (sample.update, sample.layout) != (new.update, new.layout)]
    late = [sample for sample in kept if sample.is_late]
    if new.is_late and len(late) >= _MOST_LATE_SAMPLES:  # one rank's saves must not push out what all have
        kept.remove(late[0])
    kept.append(new)
    del kept[2 : 2 - _MOST_SAMPLES]
    return kept
