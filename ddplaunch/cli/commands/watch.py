"""`ps`, `top`, `stacks` and `stop`: the commands that talk to running jobs."""

import signal
import sys
import time

import click

from ...protocol.control import Request
from ...reaper import linux
from ...render import screen, tables
from ...render.last_screen import render
from ...render.stack_groups import group_stacks, render_stacks
from ...runs.records import DamagedRecord, RunRecord
from ...words import count
from . import jobs
from .base import command, print_json, run_argument

_RECENT, _ROWS_IN_A_PIPE = 10, 72


@command
@click.option("--all", "-a", "everything", is_flag=True, help=f"Not only the last {_RECENT} that are over.")
@click.option("--failed", is_flag=True, help="Only runs that ended badly, or lost their launcher.")
def ps(everything: bool, failed: bool, as_json: bool) -> None:
    rows, over = [], 0
    for record in jobs.by_end(jobs.all_records()):
        state = record.state
        try:
            if failed and not _has_failed(record):
                continue
            if state == "running" or everything or over < _RECENT:
                status = jobs.status_of(record) if state == "running" else None
                rows.append(tables.job_row(record, status, jobs.load_report(record)))
            over += state != "running"
        except DamagedRecord as problem:
            jobs.say_skipped(problem)
    rows.sort(key=lambda row: row.state in ("finished", "lost"))
    if as_json:
        print_json(rows)
    elif rows:
        tables.print_jobs(rows)
    else:
        click.echo("No run has failed." if failed else "No runs yet.")
    if over > _RECENT and not everything:
        click.echo(f"{count(over - _RECENT, 'older run')} left out; --all shows every run.", err=as_json)


def _has_failed(record: RunRecord) -> bool:
    report = jobs.load_report(record)
    return bool(report.exit_code and report.verdict.kind != "interrupted") if report else record.state == "lost"


@command
@run_argument
@click.option("--once", is_flag=True, help="Print one view and leave, as into a pipe.")
@click.option("--all", "-a", "everything", is_flag=True, help="The same, with a row for every rank of a large job.")
def top(run: str | None, once: bool, everything: bool, as_json: bool) -> None:
    """RUN is a run's name, its id or that id's beginning; the default is your only running job. q leaves."""
    from ...render.top import draw, follow
    from ...runs.sampler import Sampler

    record = jobs.running(run)
    sampler = Sampler(record, lambda: jobs.status_of(record, timeout=5.0, whole_job=True))
    others = [other.info.command[1:] for other in jobs.all_records()[:_RECENT]]
    if as_json:
        print_json(sampler.first_sample())
    elif once or everything or not sys.stdout.isatty():
        screen.show(
            draw(sampler.first_sample(), others, screen.console().width, 10**6 if everything else _ROWS_IN_A_PIPE)
        )
    else:
        follow(sampler, others)
        if final := jobs.load_report(record):
            click.echo(render(final, screen.columns(), screen.wants_colour(1)))


@command
@run_argument
@click.option("--all", "-a", "everything", is_flag=True, help="Every group of ranks, every thread and every frame.")
@click.option(
    "--locals", "with_locals", is_flag=True, help="Add the variables of your own frames, for this node's ranks."
)
def stacks(run: str | None, everything: bool, with_locals: bool, as_json: bool) -> None:
    """RUN is a run's name, its id or that id's beginning; the default is your only running job."""
    ranks = jobs.require_answer(jobs.running(run), Request("stacks", whole_job=True, with_locals=with_locals)).ranks
    groups = group_stacks(ranks, every_thread=everything or as_json)
    if as_json:
        print_json(groups)
    else:
        click.echo(render_stacks(groups, screen.columns(), every_frame=everything))


@command
@run_argument
def stop(run: str | None, as_json: bool) -> None:
    """RUN is a run's name, its id or that id's beginning; the default is your only running job. Waits for its end."""
    record = jobs.running(run)
    if launcher := jobs.suspended_launcher(record):
        linux.send_signal(launcher, signal.SIGCONT)
    jobs.require_answer(record, Request("stop"))
    while record.state == "running":
        time.sleep(0.02)
    final = jobs.load_report(record)
    if as_json:
        print_json(
            {"run_id": record.info.run_id, "verdict": final and final.verdict, "exit_code": final and final.exit_code}
        )
    else:
        click.echo(f"Run {record.info.run_id} has stopped.")
