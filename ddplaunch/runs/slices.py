"""What the checks carry from one slice of a Slurm job to the next, as they do from attempt to attempt."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from ..masking import mask_text
from ..protocol.codec import dumps, loads
from ..protocol.observations import Observation, RankView
from ..protocol.texts import map_texts
from .records import runs_folder


def slices_folder() -> Path:
    """Apart from the records, so that a launch need not read them all to find its own."""
    return runs_folder().with_name("slices")


def leave(key: str, views: Sequence[RankView]) -> None:
    carried = [RankView(view.rank) for view in views]
    for view, following in zip(views, carried, strict=True):
        for observation in view.observations:
            if kept := observation.for_next_attempt(following.observations):
                following.keep(map_texts(kept, mask_text))
    if by_rank := {view.rank: view.observations for view in carried if view.observations}:
        with contextlib.suppress(OSError):
            slices_folder().mkdir(mode=0o700, exist_ok=True)
            (slices_folder() / key).write_text(dumps(by_rank))


def inherit(key: str, views: Sequence[RankView]) -> None:
    """Nothing, if the earlier slice had another home folder or another release, or was cut off as it wrote."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        by_rank = loads(dict[int, list[Observation]], (slices_folder() / key).read_bytes())
        for view in views:
            for observation in by_rank.get(view.rank, []):
                view.keep(observation)
