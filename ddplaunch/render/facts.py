"""Puts any fact into words. Each module that is imported here registers the words for its own facts."""

from collections.abc import Sequence

from .. import checks
from ..protocol import facts
from ..protocol.observations import Fact
from ..protocol.wording import Words, detail, say, words_of
from ..words import name_ranks
from . import causes, checkpoints, crash_causes, crashes, endings, findings, nodes, waits  # noqa: F401

checks.modules("words")


def words_for(fact: Fact, ranks: Sequence[int]) -> Words:
    """Put a fact into words. `ranks` are the ranks of the verdict or the finding that it belongs to."""
    return words_of(fact, name_ranks(ranks) if ranks else "")


def headline(cause: Fact, ranks: Sequence[int], launcher: str = "") -> str:
    return (f"{launcher}: " if launcher else "") + words_for(cause, ranks).summary


def _earlier_attempt(fact: facts.EarlierAttempt, who: str) -> Words:
    summary = headline(fact.cause, fact.ranks, fact.launcher)
    return detail(f"Before that, the last attempt had ended in {fact.kind}: {summary}")


say(facts.EarlierAttempt, _earlier_attempt)
