"""The lines of the last screen that say what a run has trained, and what was checked."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..checks.catalog import BY_EXPERIMENT, COVERED
from ..protocol.verdicts import Coverage, Training
from ..runs.report import Report
from ..words import count, plain

_MOST_LINES = 2


def training_in_words(training: Training) -> str:
    """Return a text such as "48,200 updates of 256 samples; loss 2.31 to 0.42"."""
    text = f"{training.updates:,} update{'' if training.updates == 1 else 's'}"
    if training.global_batch:
        text += f" of {count(training.global_batch, 'sample')}"
    if training.first_loss is not None and training.last_loss is not None:
        text += f"; loss {training.first_loss:.3g} to {training.last_loss:.3g}"
        if training.nan_losses:
            text += f", {count(training.nan_losses, 'NaN loss')} left out"
    return text


def _sentences(coverage: Sequence[Coverage]) -> str:
    topics: dict[str, list[str]] = defaultdict(list)  # reason -> the topics that it kept from being checked
    for entry in coverage:
        if entry.state == "not_checked" and entry.is_shown:
            topics[entry.detail].append(COVERED[entry.kind].topic if entry.kind in COVERED else entry.kind)
    parts = {
        "Held": [entry.detail for entry in coverage if entry.state == "held"],
        "Partly": [entry.detail for entry in coverage if entry.state == "partly"],
        "Not checked": [f"{', '.join(same)} ({reason})" for reason, same in topics.items()],
    }
    return " ".join(f"{title}: {', '.join(details)}." for title, details in parts.items() if details)


def coverage_lines(report: Report, width: int) -> list[str]:
    """Say what was checked. Where room is short, the reasons in brackets are dropped; the report has them all."""
    # A report that was stored without `coverage` has only the kinds that held.
    held = (Coverage(kind, "held", COVERED[kind].held_text if kind in COVERED else kind) for kind in report.checked)
    coverage = [entry for entry in report.coverage or held if entry.kind not in BY_EXPERIMENT]  # those have a table
    if not any(rank.steps for rank in report.ranks) and all(entry.state == "not_checked" for entry in coverage):
        return []  # nothing was trained, so nobody would take silence for a clean bill
    text = plain(_sentences(coverage))
    options: dict[str, Any] = {"initial_indent": "  ", "subsequent_indent": "  ", "break_on_hyphens": False}
    while len(textwrap.wrap(text, width, **options)) > _MOST_LINES and (reasons := re.findall(r" \([^()]*\)", text)):
        text = text.replace(max(reasons, key=len), "")
    return textwrap.wrap(text, width, **options)
