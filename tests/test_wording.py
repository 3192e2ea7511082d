"""Every fact has words, and survives the wire."""

import dataclasses
import json
import types
import typing

import pytest

from ddplaunch.protocol import facts, probe
from ddplaunch.protocol.codec import dumps, loads
from ddplaunch.protocol.observations import Fact, Observation
from ddplaunch.protocol.verdicts import Verdict
from ddplaunch.render.wording import word_verdict

pytestmark = pytest.mark.fast
ONLY_FOR_DETECTORS = (probe.LeftTraining, probe.NanTraced, probe.HotLines, probe.ReadCheckpoint)
FACTS = [
    kind
    for kind in (*vars(facts).values(), *vars(probe).values())
    if isinstance(kind, type) and issubclass(kind, Fact) and kind not in (Fact, Observation, *ONLY_FOR_DETECTORS)
]


def example_of(kind):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return arguments[0]
    if origin is types.UnionType:
        return example_of(arguments[0])
    if origin is list:
        return [example_of(arguments[0])]
    if origin is dict:
        return {example_of(arguments[0]): example_of(arguments[1])}
    if dataclasses.is_dataclass(kind):
        kind = facts.RankFailed if kind is Fact else kind
        hints = typing.get_type_hints(kind)
        return kind(*(example_of(hints[field.name]) for field in dataclasses.fields(kind)))
    return kind(2)


@pytest.mark.parametrize("kind", FACTS, ids=lambda kind: kind.tag)
def test_a_fact_has_words_and_is_data_in_the_report(kind):
    verdict = Verdict.of("crash", [1], example_of(kind))
    assert loads(Verdict, dumps(verdict)) == verdict
    report = word_verdict(verdict)
    assert list(json.loads(json.dumps(report.facts, allow_nan=False))) == [kind.tag]
    is_silent_here = kind in (facts.JobGoesOn, facts.KnownErrors)  # the one qualifies a summary; "2" names no error
    assert report.summary or report.details or report.hints or is_silent_here
