"""The lines of the last screen that say what a rehearsal ran, and what it did to files."""

import textwrap

from ..protocol.rehearsal import Rehearsal, Row
from ..protocol.wording import frame_line
from ..words import count, listing, plain
from .screen import clip


def _stages(rehearsal: Rehearsal) -> dict[str, int]:
    """Return how often each stage of training ran. Epochs are left out for a script that has none."""
    epochs = {"short epoch" if rehearsal.has_cut else "epoch": rehearsal.epochs} if rehearsal.epochs else {}
    return epochs | {"evaluation": rehearsal.evaluations, "save": rehearsal.saves}


def cycle_in_words(rehearsal: Rehearsal) -> str:
    return listing([count(times, stage) if times else f"no {stage}" for stage, times in _stages(rehearsal).items()])


def what_ran(rehearsal: Rehearsal) -> str:
    stages = _stages(rehearsal)
    ran = listing([count(times, stage) for stage, times in stages.items() if times])
    missed = " or ".join(named for named in ("an evaluation", "a save") if not stages[named.split()[1]])
    return " ".join(f"{title}: {text}." for title, text in (("Ran", ran), ("Never reached", missed)) if text)


def remarks(rehearsal: Rehearsal) -> list[str]:
    lines = []
    if rehearsal.failed_when_cut:
        lines.append(f"In short epochs {rehearsal.failed_when_cut}. That was our doing: it passes with whole ones.")
    if rehearsal.unconfirmed:
        lines.append(
            f"This is the run in short epochs. One with whole epochs had not got as far after {rehearsal.unconfirmed}, "
            "so it is not known whether the shortening plays a part. With less data it would be."
        )
    if rehearsal.is_first_job:
        lines.append("This was the command's first job. What the command does after it was not run.")
    if rehearsal.held_back:
        lines.append(f"Held back, as in every rehearsal: {listing(rehearsal.held_back, 8)}.")
    if rehearsal.left:
        lines.append(f"It made these, and left them since others may use them: {listing(rehearsal.left, 12)}.")
    if rehearsal.is_unprotected:
        lines.append("It ran under --no-sandbox: what it wrote is real, and a real run might resume from it.")
    if rehearsal.restored:
        lines.append(f"Put back as before: {listing(rehearsal.restored, 6)}.")
    if rehearsal.made:
        lines.append(f"It made checkpoints that a real run might resume from: {listing(rehearsal.made, 6)}.")
    return lines


def table_lines(rows: list[Row], width: int) -> list[str]:
    states, lines = max(len(row.state) for row in rows), []
    for row in rows:
        lead = f"  {row.name:9} {row.state:{states}}  "
        indent = " " * len(lead)
        options = {"initial_indent": lead, "subsequent_indent": indent, "break_on_hyphens": False}
        lines += textwrap.wrap(plain(row.text), width, **options) or [lead.rstrip()]  # type: ignore[arg-type]
        if row.frame and row.state == "differs":
            lines.append(clip(f"{indent}  {frame_line(row.frame)}", max(width, 80)))
        for detail in row.details:
            lines += textwrap.wrap(detail, width, initial_indent=indent, subsequent_indent=indent)
    return lines
