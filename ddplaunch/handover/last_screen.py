"""What is said when the command has ended, after all that its tools have printed."""

import contextlib
import socket
import sys
import time
from dataclasses import replace

from ..errors import LaunchError
from ..job.spec import STDERR, JobSpec
from ..masking import mask_command
from ..render import screen
from ..render.last_screen import one_line, render
from ..runs import records
from ..runs.report import Report, VerdictReport
from ..runtime.reporting import github
from ..runtime.reporting.notifier import Notifier
from .front import must_watch, say
from .result import CommandResult


def _show(report: Report, script: str) -> None:
    width = screen.columns() if sys.stderr.isatty() else 0
    text = f"\n{github.around(render(report, width, screen.wants_colour(STDERR)), report, script)}\n"
    try:
        with open(STDERR, "w", errors="backslashreplace", closefd=False) as stderr:
            stderr.write(text)
    except OSError:  # with `2>&1 | tee log`, Ctrl-C has ended tee too
        with contextlib.suppress(OSError), open("/dev/tty", "w", errors="backslashreplace") as terminal:
            terminal.write(text)


def conclude(spec: JobSpec, result: CommandResult, started: float) -> int:
    """Show the last screen and return the exit code. The first failure decides, as later ones may follow from it."""
    ended, survivors = result.ended, result.survivors
    own = result.own_verdict(must_watch=must_watch(spec))
    is_our_stop = own and own.kind == "finding"
    failures = [
        job for job in result.failures if not (is_our_stop and job.report and job.report.verdict.kind == "interrupted")
    ]
    for job in failures[1:]:
        say(f"a later job has failed too: {one_line(job.report, 'end') if job.report else job.error}")
    if failures:
        if failures[0].report is None:
            raise LaunchError(failures[0].error, failures[0].code)
        report = failures[0].report
    elif own:
        command = ["ddplaunch", *mask_command(sys.argv[1:])]
        report = Report(own.exit_code, own, host=socket.gethostname(), command=command, started=started)
        report.seconds, report.name = round(time.time() - started, 3), spec.name
    else:
        if ended or survivors:
            verdict = VerdictReport("ok", [], "the command has finished", 0)
            _show(Report(0, verdict, seconds=time.time() - started, ended=ended, survivors=survivors), "")
        return int(bool(survivors))
    report = replace(report, ended=report.ended + ended, survivors=report.survivors + survivors)
    try:
        if spec.report_path:
            records.write_json(spec.report_path, report)
    except OSError as error:
        say(f"warning: could not write {spec.report_path}: {error.strerror}")
    _show(report, spec.program.target)
    if spec.notify and not failures:  # a job tells of its own end
        notifier = Notifier(spec.notify)
        notifier.send("end", report, one_line(report, "end"), lambda problem: say(f"warning: {problem}"))
        notifier.wait()
    return report.exit_code or int(bool(survivors))
