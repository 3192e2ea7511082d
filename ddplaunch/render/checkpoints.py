"""The words for what has become of a job's checkpoints."""

from ..protocol import facts
from ..protocol.wording import Words, detail, say
from ..words import count, listing

_MOST_NAMED = 12


def _kept(fact: facts.FilesKept, who: str) -> Words:
    lines = [
        f"{path} as it was before the NaN is kept as {copy}." if copy else f"No copy of {path} could be kept."
        for path, copy in fact.places.items()
    ]
    return detail(*lines[:_MOST_NAMED])


def _non_finite(fact: facts.NonFiniteFiles, who: str) -> Words:
    paths = listing(fact.paths, _MOST_NAMED)
    return detail(f"Written while the weights were not finite, and a resume might pick it: {paths}")


def _set_aside(fact: facts.FoldersSetAside, who: str) -> Words:
    why = "was made for that save, and is renamed so that no resume picks it"
    return detail(*(f"{folder} {why}: {aside}" for folder, aside in fact.places.items()))


def _last_checkpoint(fact: facts.LastCheckpoint, who: str) -> Words:
    when = (
        count(fact.step, "step")
        if fact.step == fact.update
        else f"{count(fact.update, 'update')} ({count(fact.step, 'backward pass')})"
    )
    which = "last good" if isinstance(fact, facts.LastGoodCheckpoint) else "last"
    return Words(details=[f"The {which} checkpoint is {fact.path}{(f', saved after {when}' if fact.step else '')}."])


say(facts.LastCheckpoint, _last_checkpoint)
say(facts.FilesKept, _kept)
say(facts.NonFiniteFiles, _non_finite)
say(facts.FoldersSetAside, _set_aside)
say(facts.FolderUnfinished, lambda fact, who: detail(f"{fact.path} is left unfinished, and a resume might pick it."))
