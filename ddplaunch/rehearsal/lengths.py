"""How long a loader's epoch is. This runs the script's own `__len__`, so only a rehearsal may ask."""

from typing import Any

from ..probe.torch_api import private


def batches_in(iterator: Any) -> int | None:
    """Return the batches in an epoch, or None for a stream and for an iterator that is gone."""
    try:
        return None if iterator is None else len(private.index_sampler_of(iterator))
    except (TypeError, NotImplementedError):
        return None
