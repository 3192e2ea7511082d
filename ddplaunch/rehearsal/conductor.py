"""Runs a rehearsal from its first run to its last screen."""

import contextlib
import os
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import replace

from ..errors import LaunchError
from ..job.spec import JobSpec
from ..masking import mask_command, mask_text
from ..protocol.rehearsal import Rehearsal
from ..render import screen
from ..render.last_screen import one_line, render
from ..runs import records
from ..runs.records import RunRecord
from ..runs.remains import warnings_about_killed_rehearsals
from ..runs.report import Report
from ..runtime.reporting import github
from ..runtime.reporting.notifier import Notifier
from .checking import Checking
from .runs import RunFailed, Runs, say
from .smoke import smoke_test
from .stage import Stage
from .stops import shown

_UNPROTECTED = "--no-sandbox: this rehearsal writes to your real files, trackers and stores, and leaves what it makes"


def rehearse(spec: JobSpec, first_job: Callable[[Stage], JobSpec | Report] | None = None) -> int:
    """Rehearse a job and return the exit code. `first_job` runs a command up to the job that is to be rehearsed."""
    started, began, stage = time.time(), time.monotonic(), Stage(spec)
    try:
        runs = Runs(spec, stage)
        warnings = _open(spec, stage)
        job = first_job(stage) if first_job else spec
        if isinstance(job, Report):
            report = job
        else:
            runs = Runs(job, stage) if first_job else runs
            report = Checking(runs).report() if spec.checks else smoke_test(runs)
    except RunFailed:
        report = runs.reports[-1]
    except LaunchError:
        if stage.record:
            stage.record.discard_if_unused()
        raise
    finally:
        left = stage.close()
    rehearsal = replace(
        report.rehearsal or Rehearsal(),
        left=[shown(path) for path in left if os.path.dirname(path.rstrip(os.sep)) + os.sep not in left],
        held_back=list(map(mask_text, dict.fromkeys(stage.held_back))),
        is_first_job=bool(first_job and runs.reports),
        is_unprotected=not spec.sandbox,
    )
    report = replace(
        report,
        run_id=stage.record.info.run_id if stage.record else "",
        host=socket.gethostname(),
        command=["ddplaunch", *mask_command(sys.argv[1:])],
        started=started,
        seconds=round(time.monotonic() - began, 3),
        warnings=list(dict.fromkeys(warnings + report.warnings)),
        rehearsal=rehearsal,
    )
    _conclude(report, spec, stage.record)
    return report.exit_code


def _open(spec: JobSpec, stage: Stage) -> list[str]:
    """Print the rehearsal's opening lines, and return the warnings among them."""
    if stage.record:
        say(f"run {stage.record.info.run_id}" + (f" ({spec.name})" if spec.name else ""))
    if spec.checks and spec.cpu:
        say("the check runs on the CPU, as under --cpu")
    if not spec.sandbox:
        say(f"warning: {_UNPROTECTED}")
    warnings = list(map(mask_text, [*stage.warnings, *spec.warnings, *warnings_about_killed_rehearsals()]))
    for warning in warnings:
        say(f"warning: {warning}")
    return warnings


def _conclude(report: Report, spec: JobSpec, record: RunRecord | None) -> None:
    for path in filter(None, [spec.report_path, record.report_path if record else None]):
        try:
            records.write_json(path, report)
        except OSError as error:
            say(f"warning: could not write {path}: {error.strerror}")
    width = screen.columns() if sys.stderr.isatty() else 0
    is_all_shown = not (spec.checks or spec.logs.redirects or spec.logs.shown_ranks)
    text = render(report, width, screen.wants_colour(2), was_shown=bool(width) and is_all_shown)
    with contextlib.suppress(OSError, LaunchError):
        gap = "\n" if spec.checks else ""
        print(gap + github.around(text, report, spec.program.target), file=sys.stderr, flush=True)
    if spec.notify:
        notifier = Notifier(spec.notify)
        notifier.send("end", report, one_line(report, "end"), lambda problem: say(f"warning: {problem}"))
        notifier.wait()
