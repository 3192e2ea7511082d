"""Every fact has words, and survives the wire."""

import dataclasses
import json
import types
import typing

import pytest

from ddplaunch import checks
from ddplaunch.protocol import crash_causes, facts, node_facts, observations, probe
from ddplaunch.protocol.codec import dumps, loads
from ddplaunch.protocol.observations import Fact
from ddplaunch.protocol.verdicts import Verdict
from ddplaunch.rehearsal.resume import records as resume
from ddplaunch.rehearsal.resume import words as resume_words  # noqa: F401  (registers them)
from ddplaunch.rehearsal.scaling import records as scaling
from ddplaunch.rehearsal.scaling import words  # noqa: F401  (registers them)
from ddplaunch.render.wording import word_verdict

pytestmark = pytest.mark.fast
ONLY_FOR_DETECTORS = {
    "left_training",
    "nan_traced",
    "hot_lines",
    "self_evident",
    "observation",
    "fact",
}
ONLY_FOR_DETECTORS |= {"replica", "unwrapped", "learning", "first_batches", "trained_loader", "sharded_validation"}
ONLY_FOR_DETECTORS |= {"saved_files", "points", "loaded_onto_gpu", "loaded_before_training", "step_limit", "cpu_branch"}
FACTS = {
    kind.tag: kind
    for module in (facts, node_facts, probe, observations, crash_causes, resume, scaling, *checks.modules("records"))
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Fact) and kind.tag not in ONLY_FOR_DETECTORS
}


def example_of(kind, choice):
    """`choice` picks among the values of a Literal, and between true and false."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return arguments[choice % len(arguments)]
    if origin is types.UnionType:
        return example_of(arguments[0], choice)
    if origin is list:
        return [example_of(arguments[0], choice)]
    if origin is dict:
        return {"loaded" if arguments[0] is str else 2: example_of(arguments[1], choice)}
    if dataclasses.is_dataclass(kind):
        kind = facts.RankFailed if kind is Fact else kind
        hints = typing.get_type_hints(kind)
        return kind(*(example_of(hints[field.name], choice) for field in dataclasses.fields(kind)))
    return choice % 2 == 0 if kind is bool else kind(2)


@pytest.mark.parametrize("kind", FACTS.values(), ids=FACTS)
def test_a_fact_has_words_and_is_data_in_the_report(kind):
    for choice in range(16):
        verdict = Verdict.of("crash", [1], example_of(kind, choice))
        assert loads(Verdict, dumps(verdict)) == verdict
        report = word_verdict(verdict)
        assert list(json.loads(json.dumps(report.facts, allow_nan=False))) == [kind.tag]
        is_silent_here = kind in (facts.JobGoesOn, facts.KnownErrors)  # one qualifies a summary; "2" names no error
        assert report.summary or report.details or report.hints or is_silent_here
