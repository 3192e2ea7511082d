"""The tables of `ps`, `clean` and `doctor`."""

import os
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..durations import format_duration
from ..protocol.control import Status
from ..runs.records import RunRecord
from ..runs.report import Report
from ..words import size
from .screen import cell, show, table

if TYPE_CHECKING:
    from ..gpu.doctor import Diagnosis
    from ..reaper.leftovers import Leftover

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


def job_row(record: RunRecord, status: Status | None, report: Report | None) -> JobRow:
    info = record.info
    steps = [rank.step for rank in status.ranks] if status else [rank.steps for rank in report.ranks] if report else []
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
    )


def _command_line(words: Sequence[str]) -> str:
    return shlex.join(os.path.basename(word) if os.path.isabs(word) else word for word in words)[:100]


def print_jobs(rows: Sequence[JobRow]) -> None:
    several_hosts = len({row.host for row in rows}) > 1
    shown = table(
        "RUN",
        "STATE",
        "STEP",
        "AGE",
        "VERDICT",
        *["HOST"] * several_hosts,
        "COMMAND",
        numbers=("STEP", "AGE"),
        flexible="COMMAND",
    )
    shown.columns[0].min_width = max(len(row.run_id) for row in rows)
    for row in rows:
        shown.add_row(
            cell(row.run_id),
            cell(row.state, _STYLES.get(row.state, "yellow")),
            cell("-" if row.step is None else row.step),
            cell(format_duration(max(row.age, 0))),
            cell(row.verdict or "-", _STYLES.get(row.verdict or "finished", "red")),
            *[cell(row.host[:16])] * several_hosts,
            cell(_command_line(row.command[1:])),
        )
    show(shown)


def print_leftovers(found: Sequence["Leftover"]) -> None:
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
