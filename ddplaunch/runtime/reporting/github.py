"""Under GitHub Actions: the verdict and the findings as annotations, and the last screen in the step's summary."""

import contextlib
import itertools
import os
import re
import secrets
from pathlib import Path

from ...render.last_screen import render
from ...runs.report import Report
from ...words import plain

_MOST_FOLDERS = 2000


def _escaped(text: str, also: str = "") -> str:
    return "".join(f"%{ord(char):02X}" if char in f"%\r\n{also}" else char for char in plain(text))


def _file_at(name: str, line: str, report: Report, script: str, root: str) -> str:
    """Find the path of a file that the report names without its folder. Return "" if that leaves a doubt."""
    frames = [(frame.file, str(frame.line)) for rank in report.ranks for stack in rank.stacks for frame in stack.frames]
    frames += re.findall(r'File "(.*)", line (\d+)', report.verdict.traceback)
    found = list({path for path, number in frames if (os.path.basename(path), number) == (name, line)})
    if not found:
        folders = itertools.islice(os.walk(os.path.dirname(os.path.abspath(script))), _MOST_FOLDERS)
        found = [
            os.path.join(folder, name) for folder, _, files in folders if name in files and "-packages" not in folder
        ]
    return os.path.relpath(found[0], root) if len(found) == 1 and Path(found[0]).is_relative_to(root) else ""


def around(screen: str, report: Report, script: str) -> str:
    """Writes the summary, and returns what to print. The runner is told to obey nothing in the screen."""
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return screen
    verdict, root, lines = report.verdict, os.environ.get("GITHUB_WORKSPACE") or os.getcwd(), []
    error = re.findall(r"^(?!Traceback)\S.*", verdict.traceback, re.MULTILINE)[-3:]
    said = []
    if report.exit_code:
        said.append(("error", verdict.kind, verdict.where, [verdict.summary, *error, *verdict.details, *verdict.hints]))
    for finding in (other for other in report.findings if other.summary != verdict.summary):
        level = "warning" if finding.level == "warning" else "notice"
        said.append((level, finding.kind, finding.where, [finding.summary, *finding.details, finding.fix]))
    for level, kind, where, texts in said:
        name, _, line = where.rpartition(":")
        file = _file_at(name, line, report, script, root) if name else ""
        place = f"file={_escaped(file, ':,')},line={line}," if file and line.isdigit() else ""
        message = _escaped("\n".join(filter(None, texts)))
        lines.append(f"::{level} {place}title={_escaped(f'ddplaunch: {kind}', ':,')}::{message}")
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        text = render(report, footer=False)
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        with contextlib.suppress(OSError), open(summary, "a", encoding="utf-8", errors="replace") as file_of_summary:
            file_of_summary.write(f"\n{fence}text\n{text}\n{fence}\n")
    token = secrets.token_hex(16)
    return "\n".join([*lines, f"::stop-commands::{token}", screen, f"::{token}::"])
