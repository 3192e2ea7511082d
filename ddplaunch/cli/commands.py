"""The commands besides launching."""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import click

from ..errors import LaunchError
from ..output import tables
from ..output.records import DamagedRecord, Record
from ..output.report import Report, render
from ..output.stacks import group_stacks, render_stacks
from ..process import linux
from ..supervisor.control import RankStacks
from ..wire import decode
from . import jobs, leftovers, values
from .launch import COMMANDS
from .options import gpu_selection

Function = TypeVar("Function", bound=Callable[..., Any])

_RECENT = 10

commands = click.Group("ddplaunch", context_settings={"help_option_names": ["-h", "--help"]})


def _command(function: Callable[..., int | None]) -> click.Command:
    with_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")(function)
    return commands.command(help=f"{COMMANDS[function.__name__]}\n\n{function.__doc__ or ''}")(with_json)


def _run_argument(function: Function) -> Function:
    def complete(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[str]:
        return [record.info.run_id for record in jobs.all_records() if record.info.run_id.startswith(incomplete)]

    return click.argument("run", required=False, shell_complete=complete)(function)


def _print_json(value: object) -> None:
    click.echo(json.dumps(value, default=vars, indent=1))


def _load_report(record: Record) -> Report | None:
    try:
        report = decode(Report, record.report) if record.report else None
        if report:
            render(report)
        return report
    except (TypeError, ValueError, AttributeError):
        raise DamagedRecord(f"{record.folder / 'report.json'} is damaged (a field is missing or wrong)") from None


@_command
@click.option("--all", "-a", "everything", is_flag=True, help=f"Not only the last {_RECENT} that are over.")
def ps(everything: bool, as_json: bool) -> None:
    rows, over = [], 0
    for record in jobs.all_records():
        state = record.state
        over += state != "running"
        if state == "running" or everything or over <= _RECENT:
            try:
                rows.append(
                    tables.job_row(record, jobs.status_of(record) if state == "running" else None, _load_report(record))
                )
            except DamagedRecord as problem:
                click.echo(f"ddplaunch: skipped: {problem}", err=True)
    rows.sort(key=lambda row: row.state in ("finished", "lost"))
    if as_json:
        _print_json(rows)
    elif rows:
        tables.print_jobs(rows)
    else:
        click.echo("No runs yet.")


@_command
@_run_argument
@click.option("--once", is_flag=True, help="Print one view and leave, as into a pipe.")
def top(run: str | None, once: bool, as_json: bool) -> None:
    """RUN is a run's id or its beginning; the default is your only running job. Leave with q or Ctrl-C."""
    from ..output import live

    record = jobs.running(run)
    sampler = live.Sampler(record, lambda: jobs.status_of(record, timeout=2.0))
    if as_json:
        _print_json(sampler.first_sample())
    elif once or not sys.stdout.isatty():
        tables.console().print(live.draw(sampler.first_sample(), tables.console().width))
    else:
        live.follow(sampler)
        if final := _load_report(record):
            click.echo(render(final, *tables.screen()))


@_command
@_run_argument
@click.option("--all", "-a", "everything", is_flag=True, help="Every thread and every frame.")
def stacks(run: str | None, everything: bool, as_json: bool) -> None:
    """RUN is a run's id or its beginning; the default is your only running job. The job is not disturbed."""
    ranks = [decode(RankStacks, rank) for rank in jobs.require_answer(jobs.running(run), "stacks")["ranks"]]
    groups = group_stacks(ranks, every_thread=everything or as_json)
    _print_json(groups) if as_json else click.echo(render_stacks(groups, tables.screen()[0], every_frame=everything))


@_command
@_run_argument
def stop(run: str | None, as_json: bool) -> None:
    """RUN is a run's id or its beginning; the default is your only running job. Returns once the job is gone."""
    record = jobs.running(run)
    if (launcher := linux.describe(record.info.pid)) and launcher.state == "T":
        linux.send_signal(launcher, signal.SIGCONT)
    jobs.require_answer(record, "stop")
    while record.state == "running":
        time.sleep(0.02)
    final = _load_report(record)
    if as_json:
        _print_json(
            {"run_id": record.info.run_id, "verdict": final and final.verdict, "exit_code": final and final.exit_code}
        )
    else:
        click.echo(f"Run {record.info.run_id} has stopped.")


@_command
@_run_argument
@click.option("--stacks", "with_stacks", is_flag=True, help="Add the stacks that were taken at the end.")
@click.option(
    "--log", "--rank", "rank", type=click.IntRange(0), metavar="RANK", help="Print that rank's output instead."
)
@click.option(
    "--attempt", type=click.IntRange(0), metavar="N", help="With --log: which attempt, from 0. Default: the last."
)
def report(run: str | None, with_stacks: bool, rank: int | None, attempt: int | None, as_json: bool) -> None:
    """RUN is a run's id or its beginning; the default is the latest run."""
    record = jobs.by_id(run) if run else _latest(finished=rank is None)
    if rank is not None:
        _print_log(record, rank, attempt, as_json)
        return
    final = _load_report(record)
    if final is None:
        why = {
            "running": "is still running",
            "lost": "lost its launcher",
            "elsewhere": f"has not ended on {record.info.host}",
        }
        raise LaunchError(
            f"run {record.info.run_id} {why[record.state]}, so it has no report; try --log 0", jobs.NOT_THERE
        )
    if as_json:
        _print_json(record.report)
        return
    click.echo(render(final, *tables.screen(), footer=False))
    if with_stacks:
        ranks = [
            RankStacks(rank.rank, rank.stacks, "" if rank.stacks else "no stack was taken") for rank in final.ranks
        ]
        click.echo("\n" + render_stacks(group_stacks(ranks, every_thread=True), tables.screen()[0], every_frame=True))
    else:
        click.echo(f"\n  Add --stacks, or --log RANK. The files are in {record.folder}")


def _latest(*, finished: bool) -> Record:
    records = jobs.all_records()
    for record in records:
        try:
            if not finished or record.state == "lost" or _load_report(record):
                return record
        except DamagedRecord as problem:
            click.echo(f"ddplaunch: skipped: {problem}", err=True)
    if not records:
        raise LaunchError("there are no runs yet", jobs.NOT_THERE)
    return records[0]


def _print_log(record: Record, rank: int, attempt: int | None, as_json: bool) -> None:
    attempts = [int(folder.name.removeprefix("attempt_")) for folder in record.folder.glob("attempt_[0-9]*")]
    path = record.log_path(max(attempts, default=0) if attempt is None else attempt, rank)
    if not path.exists():
        raise LaunchError(
            f"run {record.info.run_id} has no output of rank {rank} in {path.parent.name}", jobs.NOT_THERE
        )
    data = b"".join(part.read_bytes() for part in (path.with_suffix(".log.1"), path) if part.exists())
    _print_json({"rank": rank, "log": data.decode(errors="replace")}) if as_json else click.echo(data, nl=False)


@_command
@click.option("--yes", "-y", is_flag=True, help="End them without asking.")
def clean(yes: bool, as_json: bool) -> int:
    """Lists them, and ends them once you confirm. Live jobs and other users' processes are never touched."""
    found = leftovers.find()
    if not as_json:
        tables.print_leftovers(found) if found else click.echo("No leftover ranks.")
    if found and not yes and not as_json:
        try:
            yes = click.confirm(f"End these {len(found)} processes?", err=True)
        except click.Abort:
            click.echo(err=True)
        if not yes:
            click.echo("Nothing was ended. Pass --yes to end them without a question.")
    survivors = leftovers.end(found) if yes else []
    if as_json:
        _print_json({"leftovers": found, "ended": yes, "survivors": survivors})
    elif found and yes:
        click.echo(
            f"These would not die: {' '.join(map(str, survivors))}" if survivors else f"Ended {len(found)} processes."
        )
    return int(bool(survivors))


@_command
@click.option("--gpus", type=values.Parsed("LIST", gpu_selection), help="Test only these of the visible GPUs.")
@click.option(
    "--python",
    type=click.Path(),
    envvar=["DDPLAUNCH_PYTHON", "PYTHON_EXEC"],
    help="The interpreter whose torch to test.",
)
@click.option(
    "--timeout",
    type=values.Parsed("TIME", values.positive_duration),
    default="20s",
    help="When to call it a hang. Default: 20s.",
)
def doctor(gpus: list[str] | None, python: str | None, timeout: float, as_json: bool) -> int:
    """Exits with 1 if something is broken."""
    from ..gpu.doctor import examine
    from ..job.checks import find_executable
    from .hardware import find_visible

    python = find_executable(os.path.expanduser(python), "the interpreter") if python else sys.executable
    announce = (lambda text: click.echo(f"{text}...", err=True)) if sys.stderr.isatty() else (lambda text: None)
    diagnosis = examine(find_visible(gpus), ",".join(gpus or []), python, timeout, announce)
    _print_json(diagnosis) if as_json else tables.print_diagnosis(diagnosis)
    return int(not diagnosis.healthy)
