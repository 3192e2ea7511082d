"""The words for what has become of a job's checkpoints."""

from ..protocol import facts
from ..protocol.observations import Fact
from ..words import count, listing
from .words import Words


def words_for_checkpoints(fact: Fact, who: str) -> Words | None:
    match fact:
        case facts.LastCheckpoint(path, step, update):
            when = (
                count(step, "step") if step == update else f"{count(update, 'update')} ({count(step, 'backward pass')})"
            )
            which = "last good" if isinstance(fact, facts.LastGoodCheckpoint) else "last"
            return Words(details=[f"The {which} checkpoint is {path}{f', saved after {when}' if step else ''}."])
        case facts.FilesPutBack():
            return Words(details=_put_back(fact))
        case facts.FilesKept(places):
            return Words(details=where_kept(places))
    return None


def where_kept(places: dict[str, str]) -> list[str]:
    return [f"The earlier version of {path} is kept as {place}." for path, place in list(places.items())[:12]]


def _put_back(fact: facts.FilesPutBack) -> list[str]:
    lines = []
    if fact.cut_short:
        lines.append(f"The save to {listing(fact.cut_short, 12)} was cut short.")
    if fact.paths:
        why = "as before that save" if fact.cut_short else "since the job ended in the middle of saving"
        lines.append(f"Put back {'as before that NaN' if fact.is_after_nan else why}: {listing(fact.paths, 12)}")
    if fact.set_aside:
        lines.append(f"Written since, and renamed so that no resume picks it: {listing(fact.set_aside, 12)}")
    return lines
