"""What the checks carry from one slice of a Slurm job to the next, as they do from attempt to attempt."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from ..masking import mask_text
from ..protocol.cluster import SlurmJob
from ..protocol.codec import dumps, loads
from ..protocol.observations import Observation, RankView
from ..protocol.texts import map_texts
from .records import runs_folder


def slices_folder() -> Path:
    """Slices are kept apart from the records, so that a launch need not read all records to find its own."""
    return runs_folder().with_name("slices")


def leave(job: SlurmJob, views: Sequence[RankView]) -> None:
    carried = [RankView(view.rank) for view in views]
    for view, following in zip(views, carried, strict=True):
        for observation in view.observations:
            if kept := observation.for_next_attempt(following.observations):
                following.keep(map_texts(kept, mask_text))
    if by_rank := {view.rank: view.observations for view in carried if view.observations}:
        with contextlib.suppress(OSError):
            slices_folder().mkdir(mode=0o700, exist_ok=True)
            (slices_folder() / f"{job.key}.{job.requeues}").write_text(dumps(by_rank))


def inherit(job: SlurmJob, views: Sequence[RankView]) -> None:
    """Load the previous slice's notes. An older slice's lack the saves since, so a resume would look wrong."""
    path = slices_folder() / f"{job.key}.{job.requeues - 1}"
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        by_rank = loads(dict[int, list[Observation]], path.read_bytes())
        for view in views:
            for observation in by_rank.get(view.rank, []):
                if isinstance(observation, Observation):  # another release may have left it
                    view.keep(observation)
