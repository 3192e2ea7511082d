"""The tables of `ps`, `clean` and `doctor`."""

import os
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..durations import format_duration
from ..protocol.control import RankStatus, Status
from ..runs.records import RunInfo, RunRecord
from ..runs.report import RankReport, Report
from ..words import accumulates, count, plain, size, steps_cell
from .command_lines import short_command
from .screen import cell, clip, console, show, table

if TYPE_CHECKING:
    from rich.text import Text

    from ..gpu.doctor import Diagnosis
    from ..reaper.leftovers import LeftoverProcess

_WIDE, _LEAST_FOR_A_COMMAND = 120, 28
_STYLES = {"ok": "green", "running": "green", "warning": "yellow", "interrupted": "yellow", "finished": ""}


@dataclass
class JobRow:
    run_id: str
    state: str
    step: int | None
    age: float
    verdict: str | None
    summary: str
    exit_code: int | None
    host: str
    pid: int
    command: list[str]
    name: str
    started: float
    folder: str
    updates: int | None  # `step` counts backward passes


def job_row(record: RunRecord, status: Status | None, report: Report | None) -> JobRow:
    info = record.info
    steps: list[int] = []
    ranks: Sequence[RankStatus | RankReport] = []
    if status:
        ranks, steps = status.ranks, [rank.step for rank in status.ranks]
    elif report:
        ranks, steps = report.ranks, [rank.steps for rank in report.ranks]
    state = status.state if status else "no answer" if record.state == "running" else record.state
    verdict: tuple[str | None, str, int | None] = (None, "", None)
    if report:
        verdict = report.verdict.kind, report.verdict.summary, report.exit_code
    return JobRow(
        info.run_id,
        state,
        min(steps, default=None),
        time.time() - info.started,
        *verdict,
        info.host,
        info.pid,
        info.command,
        info.name,
        info.started,
        info.cwd,
        min((rank.updates for rank in ranks), default=None),
    )


def _command_line(words: Sequence[str]) -> str:
    return shlex.join(os.path.basename(word) if os.path.isabs(word) else word for word in words)[:100]


def _folder(path: str, is_wide: bool) -> str:
    home = os.path.expanduser("~")
    path = "~" + path.removeprefix(home) if (path + os.sep).startswith(home + os.sep) else path
    text, most = (path, 30) if is_wide else (os.path.basename(path) or path, 12)
    return text if len(text) <= most else "..." + text[3 - most :]


def _cells(row: JobRow, is_wide: bool) -> dict[str, str]:
    return {
        "RUN": row.run_id,
        "NAME": clip(row.name, 32 if is_wide else 14),
        "STATE": row.state,
        "STEP": "-" if row.step is None else steps_cell(row.updates or 0, row.step),
        "STARTED": time.strftime("%b %d %H:%M", time.localtime(row.started)),
        "AGE": format_duration(max(row.age, 0)),
        "VERDICT": row.verdict or "-",
        "HOST": row.host[:16],
        "FOLDER": _folder(row.folder, is_wide),
    }


def print_jobs(rows: Sequence[JobRow]) -> None:
    """Print the table of `ps`. What went wrong gets a line under its row, as do commands that have no room."""
    width = console().width
    cells = [{name: cell(text) for name, text in _cells(row, width >= _WIDE).items()} for row in rows]
    is_left_out = {
        "NAME": not any(row.name for row in rows),
        "HOST": len({row.host for row in rows}) == 1,
        "AGE": width < _WIDE,
    }
    widths = {
        name: max(len(name), *(line[name].cell_len for line in cells)) for name in cells[0] if not is_left_out.get(name)
    }
    room = width - sum(widths.values()) - 2 * len(widths)
    longest = max(len(short_command(row.command[1:], [], width)) for row in rows)
    is_beside = room >= min(max(longest, len("COMMAND")), _LEAST_FOR_A_COMMAND)

    def show_line(texts: dict[str, "Text"], command: "Text") -> None:
        for name, size_of_column in widths.items():
            texts[name].align("right" if name in ("STEP", "AGE") else "left", size_of_column)
        line = [texts[name] for name in widths]
        show(cell("  ").join([*line, command] if is_beside else line), crop=True)

    def show_below(text: str) -> None:
        show(cell(clip(" " * 8 + text, width), "dim"), crop=True)

    show_line({name: cell(name, "bold") for name in widths}, cell("COMMAND", "bold"))
    commands = [row.command[1:] for row in rows]
    for row, texts in zip(rows, cells, strict=True):
        texts["STATE"].stylize(_STYLES.get(row.state, "yellow"))
        texts["VERDICT"].stylize(_STYLES.get(row.verdict or "finished", "red"))
        command = short_command(row.command[1:], commands, room if is_beside else width - 8)
        show_line(texts, cell(command))
        if not is_beside:
            show_below(command)
        if row.verdict not in (None, "ok"):
            show_below(row.summary)


def describe_run(info: RunInfo, report: Report) -> str:
    started = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(info.started))
    name = f" ({info.name})" if info.name else ""
    folder = f" in {info.cwd}" if info.cwd else ""
    lines = [f"Run {info.run_id}{name}, started {started} on {info.host}{folder}", f"  {shlex.join(info.command)}"]
    if slowest := min(report.ranks, key=lambda rank: rank.steps, default=None):
        made = count(slowest.steps, "step")
        if accumulates(slowest.updates, slowest.steps):
            made = f"{count(slowest.updates, 'update')} in {count(slowest.steps, 'backward pass')}"
        lines.append(f"  Its last attempt made {made}.")
    return "\n".join(plain(line).replace("\n", " ") for line in lines)


def print_leftovers(found: Sequence["LeftoverProcess"]) -> None:
    shown = table(
        "PID", "RANK", "AGE", "MEMORY", "COMMAND", numbers=("PID", "RANK", "AGE", "MEMORY"), flexible="COMMAND"
    )
    for process in found:
        age = format_duration(max(time.time() - process.started, 0))
        cells = process.pid, process.rank or "-", age, size(process.memory), _command_line(process.command)
        shown.add_row(*map(cell, cells))
    show(shown)


def print_diagnosis(diagnosis: "Diagnosis") -> None:
    shown = table("CHECK", "STATE", "FOUND")
    shown.columns[-1].no_wrap = False
    for finding in diagnosis.findings:
        found = f"{finding.value}: {finding.advice}" if finding.advice else finding.value
        shown.add_row(cell(finding.name), cell(finding.state, _STYLES.get(finding.state, "red")), cell(found))
    show(shown)
    print()
    show(cell(f"This works here:  {diagnosis.command}" if diagnosis.command else diagnosis.advice, "bold"))
