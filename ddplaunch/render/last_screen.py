"""Reports and warnings as text for the screen. Whatever came from a rank is plain text here."""

import sys
import textwrap

import click

from ..checks.catalog import BY_EXPERIMENT, MISTAKES, WASTES
from ..checks.time.words import rate_in_words, split_in_words
from ..durations import format_duration
from ..protocol.observations import EndedProcess
from ..protocol.rehearsal import Rehearsal
from ..protocol.verdicts import Training
from ..protocol.wording import frame_line
from ..runs.report import FindingReport, PlaceReport, Report, TimeReport, VerdictReport
from ..words import count, listing, name_ranks, plain
from .coverage import coverage_lines, training_in_words
from .gpu_faults import describe_faults
from .rehearsal import remarks, table_lines, what_ran
from .screen import clip
from .tracebacks import traceback_lines

_LONGEST_LINE = 400
_PIPE_WIDTH = 120
_MOST_FINDINGS = 6
_MOST_PROCESSES = 16
_WORTH_TIMING = 1.0
Block = list[str]  # lines that stand together, between empty ones


def _paragraph(text: str, width: int, first: str = "  ", rest: str = "  ") -> list[str]:
    lines = []
    for line in plain(text).split("\n"):
        if line.startswith("  "):  # a quoted line is not wrapped
            lines.append(rest + clip(line, _LONGEST_LINE))
        else:
            lead = rest if lines else first
            options = {"break_long_words": False, "break_on_hyphens": False}
            lines += textwrap.wrap(line, width, initial_indent=lead, subsequent_indent=rest, **options)  # type: ignore[arg-type]
    return lines


def _paragraphs(texts: list[str], width: int) -> list[str]:
    return [line for text in texts for line in _paragraph(text, width)]


def place_lines(places: list[PlaceReport], width: int) -> list[str]:
    labels = [name_ranks(place.ranks) for place in places]
    lines = []
    for label, place in zip(labels, places, strict=True):
        lines.append(f"  {label:{max(map(len, labels))}}  {place.doing}")
        lines += [clip(f"      {frame_line(frame)}", max(width, 80)) for frame in place.frames]
        if place.host_at:
            lines.append(clip(f"      the host ran on to {frame_line(place.host_at)}", max(width, 80)))
    return lines


def _styled(text: str, colour: str, use_colour: bool) -> str:
    return click.style(text, fg=colour, bold=True) if use_colour else text


def render_remark(text: str, width: int) -> str:
    return "\n".join(_paragraph(f"ddplaunch: {text}", width or sys.maxsize, first=""))


def render_warning(text: str, places: list[PlaceReport], width: int, colour: bool) -> str:
    width = width or _PIPE_WIDTH
    lines = _paragraph(f"ddplaunch: warning: {text}", width, first="") + place_lines(places, width)
    return "\n".join(lines).replace("ddplaunch: warning:", _styled("ddplaunch: warning:", "yellow", colour), 1)


def render_verdict(
    verdict: VerdictReport, seconds: float, width: int, colour: bool, *, was_shown: bool = False
) -> list[Block]:
    """Return the headline and the paragraphs under it. `was_shown`: the rank's own traceback is on the screen."""
    width = width or _PIPE_WIDTH
    hosts = f", on {listing(verdict.hosts, 3)}" if verdict.hosts and verdict.ranks else ""
    headline = plain(f"ddplaunch: {verdict.kind} after {format_duration(seconds)}: {verdict.summary}{hosts}")
    tone = {"ok": "green", "interrupted": "yellow"}.get(verdict.kind, "red")
    victims = f"{count(len(verdict.victims), 'other rank')} failed only as a result." if verdict.victims else ""
    return [
        [_styled(headline, tone, colour)],
        _paragraphs(describe_faults(verdict.gpu_faults), width),
        [f"  {clip(line, _LONGEST_LINE)}" for line in traceback_lines(verdict.traceback, is_brief=was_shown)],
        _paragraphs([*verdict.details, victims], width),
        place_lines(verdict.places, width),
        [line for hint in verdict.hints for line in _paragraph(hint, width, "  Fix: ", "       ")],
    ]


def _finding_lines(finding: FindingReport, width: int) -> list[str]:
    return _paragraphs(finding.details, width) + _paragraph(finding.fix, width, "  Fix: ", "       ")


def _time_line(time: TimeReport) -> str:
    samples = f" and {rate_in_words(time.samples_per_second)} samples" if time.samples_per_second else ""
    return f"Time: {split_in_words(time.shares)}. {rate_in_words(time.updates_per_second)} updates{samples} a second."


def _ended_lines(ended: list[EndedProcess]) -> list[str]:
    lines = []
    for was_busy, state in ((True, "still writing or sending"), (False, "not seen to write or send any more")):
        if names := [f"{process.name} (pid {process.pid})" for process in ended if process.was_busy == was_busy]:
            what = f"{count(len(names), 'process')} that the script left behind"
            lines.append(f"Ended {what}, {state}: {listing(names, _MOST_PROCESSES)}.")
    return lines


def _also(findings: list[FindingReport], width: int) -> list[Block]:
    shown = findings[:_MOST_FINDINGS]
    return [_paragraph(f"Also, {finding.summary}.", width) + _finding_lines(finding, width) for finding in shown]


def _note_lines(report: Report) -> list[str]:
    notes = (note for note in report.findings if note.level == "note" and note.kind not in WASTES)
    return [plain(f"  Note: {note.summary}. {note.fix}".partition("\n")[0].rstrip()) for note in notes]


def _standing(report: Report) -> list[FindingReport]:
    """Return the warnings of mistakes and of wastes, which the last screen repeats."""
    return [found for found in report.findings if found.kind in (*MISTAKES, *WASTES) and found.level == "warning"]


def _what_was_trained(report: Report, training: Training) -> str:
    done = report.verdict.facts.get("steps_done")
    if done is None:
        return training_in_words(training)
    return report.verdict.summary if done.get("reached") else f"every rank made {training_in_words(training)}"


def one_line(report: Report, event: str) -> str:
    verdict, who = report.verdict, report.name or f"run {report.run_id}"
    what = {"stall": "stalled", "restart": f"restarts, {verdict.kind}"}.get(event, verdict.kind)
    standing = _standing(report)
    ending = f", but {standing[0].summary}" if standing and verdict.kind == "ok" else f": {verdict.summary}"
    return f"{who} on {report.host}: {what} after {format_duration(report.seconds)}{ending}"


def _check_blocks(report: Report, rehearsal: Rehearsal, verdict: list[Block], width: int, footer: bool) -> list[Block]:
    """Lay out the end of `--check`: a table comes under the headline."""
    headline, *about_the_verdict = verdict
    if report.verdict.kind == "ok" and any(row.state == "cannot tell" for row in rehearsal.rows):
        headline = [f"ddplaunch: undecided after {format_duration(report.seconds)}: {report.verdict.summary}"]
    unsaid = [
        found for found in report.findings if found.level == "warning" and found.summary != report.verdict.summary
    ]
    in_table = [finding for finding in unsaid if finding.kind in (*BY_EXPERIMENT, "not_resumed")]
    advice = dict.fromkeys(tuple(_finding_lines(finding, width)) for finding in in_table)
    last = remarks(rehearsal)
    if footer and report.exit_code and report.run_id:
        last.append(f"The ranks' output in the last run: ddplaunch logs {report.run_id}")
    return [
        headline,
        table_lines(rehearsal.rows, width),
        *about_the_verdict,
        [line for lines in advice for line in lines],
        *_also([other for other in unsaid if other not in in_table and other.kind not in WASTES], width),
        coverage_lines(report, width) + _note_lines(report) + _paragraphs(last, width),
    ]


def _job_blocks(report: Report, verdict: list[Block], width: int, colour: bool, footer: bool) -> list[Block]:
    head, *blocks = verdict
    kind, ok_after = report.verdict.kind, f"ddplaunch: ok after {format_duration(report.seconds)}"
    has_failed = kind not in ("ok", "interrupted", "finding")
    mistakes = [finding for finding in _standing(report) if finding.summary != report.verdict.summary]
    mistakes.sort(key=lambda finding: (finding.kind in WASTES, finding.kind != "ended_with_nan"))
    if has_failed:  # beside a failure, speed is a distraction
        mistakes = [finding for finding in mistakes if not finding.kind.startswith("slow_")]
    if kind == "ok" and mistakes:
        first = mistakes.pop(0)
        head = [_styled(plain(f"{ok_after}, but {first.summary}"), "yellow", colour)]
        blocks.insert(0, _finding_lines(first, width))
    elif kind == "ok" and report.training:
        head = [_styled(f"{ok_after}: {_what_was_trained(report, report.training)}", "green", colour)]
    if kind == "ok" and report.rehearsal:
        head += _paragraph(what_ran(report.rehearsal), width)
    if not has_failed:
        head += coverage_lines(report, width)
    if kind in ("ok", "interrupted") and not report.rehearsal and report.time and report.time.seconds >= _WORTH_TIMING:
        head += _paragraph(_time_line(report.time), width)
    closing = _paragraphs(_closing_remarks(report, footer), width)
    return [head + _note_lines(report), *blocks, *_also(mistakes, width), closing]


def _closing_remarks(report: Report, footer: bool) -> list[str]:
    shown = tuple(finding.summary for finding in report.findings if finding.kind in (*MISTAKES, *WASTES))
    others = [warning for warning in report.warnings if not warning.startswith(shown)]
    lines = [f"Warning: {warning}" for warning in others[-3:]] if report.exit_code else []
    if report.dropped_steps:
        lines.append(f"Dropped {count(report.dropped_steps, 'step')} whose gradients were not finite.")
    if len(report.attempts) > 1:
        earlier = listing([attempt.verdict.kind for attempt in report.attempts[:-1]])
        lines.append(f"Earlier attempts, from attempt {report.attempts[0].attempt} on, ended in: {earlier}.")
    lines += _ended_lines(report.ended) + (remarks(report.rehearsal) if report.rehearsal else [])
    if report.survivors:
        lines.append(f"These could not be killed, and may be stuck in a driver: {listing(report.survivors, 8)}.")
    elif report.exit_code and report.ranks:
        helpers = f" and {count(report.helpers, 'helper process')}" if report.helpers else ""
        lines.append(f"Nothing is left of {count(len(report.ranks), 'rank')}{helpers} ({report.start.mode} start).")
    if footer and report.exit_code and report.run_id and report.ranks:
        lines.append(f"Stacks and logs: ddplaunch report {report.run_id}")
    return lines


def render(
    report: Report, width: int = 0, colour: bool = False, *, footer: bool = True, was_shown: bool = False
) -> str:
    width = width or _PIPE_WIDTH
    verdict = render_verdict(report.verdict, report.seconds, width, colour, was_shown=was_shown)
    if report.rehearsal and report.rehearsal.rows:
        blocks = _check_blocks(report, report.rehearsal, verdict, width, footer)
    else:
        blocks = _job_blocks(report, verdict, width, colour, footer)
    return "\n\n".join("\n".join(block) for block in blocks if block)
