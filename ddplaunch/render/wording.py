"""Puts verdicts and findings into words, in the form that the report stores."""

import json
import re
from collections.abc import Sequence
from typing import Any

from .. import debug_log
from ..protocol.codec import dumps
from ..protocol.facts import CaughtException, JobGoesOn
from ..protocol.observations import Fact
from ..protocol.verdicts import Activity, Finding, Place, Verdict
from ..protocol.wording import Words
from ..runs.report import FindingReport, PlaceReport, VerdictReport
from ..words import name_ranks
from .facts import headline, words_for


def awaited(activity: Activity) -> str:
    """Return what a rank waits for, in words that can follow "waiting"."""
    if not activity.operation:
        return "for its GPU" if activity.seq is None else f"in NCCL's set-up for collective #{activity.seq}"
    if activity.peer is not None:
        return f"in {activity.operation} with rank {activity.peer}"
    return f"in {activity.operation}" + ("" if activity.seq is None else f" #{activity.seq}")


def doing(activity: Activity) -> str:
    if activity.state == "waiting":
        return f"waiting {awaited(activity)}"
    return {"unanswering": "not answering", "unknown": "elsewhere"}.get(activity.state, activity.state)


def word_places(places: Sequence[Place]) -> list[PlaceReport]:
    return [PlaceReport(place.ranks, doing(place.activity), place.frames, place.host_at) for place in places]


def _as_data(facts: Sequence[Fact]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so those become the strings "NaN", "Infinity" and "-Infinity"."""
    return dict(json.loads(dumps({fact.tag: vars(fact) for fact in facts}), parse_constant=str))


def _words_of(verdict: Verdict) -> list[Words]:
    cause, *rest = (words_for(fact, verdict.ranks) for fact in verdict.facts)
    if rest and isinstance(verdict.facts[0], CaughtException):
        # The later facts result from the caught exception, and need no fix of their own.
        result = [f"Then {rest[0].summary}."] if rest[0].summary else []
        return [cause, Words("", [*result, *rest[0].details]), *(words._replace(fixes=()) for words in rest[1:])]
    return [cause, *map(_as_detail, rest)]


def _as_detail(words: Words) -> Words:
    sentence = re.sub("^(rank|the )", lambda found: found[0].capitalize(), words.summary) + "."
    return words._replace(details=[sentence, *words.details]) if words.is_a_detail_too else words


def _bare_report(verdict: Verdict, summary: str) -> VerdictReport:
    return VerdictReport(
        verdict.kind,
        verdict.ranks,
        summary,
        verdict.exit_code,
        traceback=verdict.traceback,
        victims=verdict.victims,
        hosts=verdict.hosts,
        where=verdict.where,
        gpu_faults=verdict.gpu_faults,
        facts=_as_data(verdict.facts),
    )


def word_verdict(verdict: Verdict) -> VerdictReport:
    said = _words_of(verdict)
    advising = [words for words in said if words.has_the_fix] or said
    report = _bare_report(verdict, headline(verdict.facts[0], verdict.ranks, verdict.launcher))
    report.details = [line for words in said for line in words.details]
    report.hints = [fix for words in advising for fix in words.fixes]
    report.places = word_places(verdict.places)
    return report


def word_verdict_safely(verdict: Verdict) -> VerdictReport:
    """Word a verdict. If the wording fails, return the bare verdict with a line that says so."""
    try:
        return word_verdict(verdict)
    except Exception as error:
        debug_log.swallowed("wording a verdict")
        cause = verdict.facts[0].tag.replace("_", " ")
        report = _bare_report(verdict, f"{name_ranks(verdict.ranks)}: {cause}" if verdict.ranks else cause)
        report.details = [f"ddplaunch has a fault in wording this verdict: {error!r}"]
        return report


def word_finding(finding: Finding) -> tuple[FindingReport, str]:
    """Return a finding in two forms: its entry in the report, and the text of its warning."""
    said = [words_for(fact, finding.ranks) for fact in finding.facts]
    fixes = list(dict.fromkeys(fix for words in said for fix in words.fixes))
    fixes = fixes[-1:] if finding.level == "note" else fixes  # a note is one line
    summary, data = said[0].summary, _as_data(finding.facts)
    details = [line for words in (said[0], *map(_as_detail, said[1:])) for line in words.details]
    report = FindingReport(
        finding.kind, finding.level, finding.ranks, finding.where, summary, " ".join(fixes), data, details
    )
    lines = [*details, *fixes]
    if JobGoesOn() in finding.facts:
        summary += "; the job goes on"
    if any(line.startswith("  ") for line in details):  # a quoted line keeps its shape
        return report, "\n".join([f"{summary}.", *lines])
    rest = " ".join(
        [*(line if line.endswith((".", ":")) or line[0] == " " else f"{line}." for line in lines[:-1]), *lines[-1:]]
    )
    return report, f"{summary}. {rest}" if rest else summary
