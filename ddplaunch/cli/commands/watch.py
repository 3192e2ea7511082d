"""`ps`, `top`, `stacks` and `stop`: the commands that talk to running jobs."""

import signal
import sys
import time

import click

from ...reaper import linux
from ...render import screen, tables
from ...render.last_screen import render
from ...render.stack_groups import group_stacks, render_stacks
from ...runs.records import DamagedRecord
from . import jobs
from .base import command, print_json, run_argument

_RECENT = 10


@command
@click.option("--all", "-a", "everything", is_flag=True, help=f"Not only the last {_RECENT} that are over.")
def ps(everything: bool, as_json: bool) -> None:
    rows, over = [], 0
    for record in jobs.all_records():
        state = record.state
        over += state != "running"
        if state == "running" or everything or over <= _RECENT:
            try:
                status = jobs.status_of(record) if state == "running" else None
                rows.append(tables.job_row(record, status, jobs.load_report(record)))
            except DamagedRecord as problem:
                jobs.say_skipped(problem)
    rows.sort(key=lambda row: row.state in ("finished", "lost"))
    if as_json:
        print_json(rows)
    elif rows:
        tables.print_jobs(rows)
    else:
        click.echo("No runs yet.")


@command
@run_argument
@click.option("--once", is_flag=True, help="Print one view and leave, as into a pipe.")
def top(run: str | None, once: bool, as_json: bool) -> None:
    """RUN is a run's id or its beginning; the default is your only running job. Leave with q or Ctrl-C."""
    from ...render.top import draw, follow
    from ...runs.sampler import Sampler

    record = jobs.running(run)
    sampler = Sampler(record, lambda: jobs.status_of(record, timeout=2.0))
    if as_json:
        print_json(sampler.first_sample())
    elif once or not sys.stdout.isatty():
        screen.show(draw(sampler.first_sample(), screen.console().width))
    else:
        follow(sampler)
        if final := jobs.load_report(record):
            click.echo(render(final, screen.columns(), screen.wants_colour(1)))


@command
@run_argument
@click.option("--all", "-a", "everything", is_flag=True, help="Every thread and every frame.")
def stacks(run: str | None, everything: bool, as_json: bool) -> None:
    """RUN is a run's id or its beginning; the default is your only running job. The job is not disturbed."""
    ranks = jobs.require_answer(jobs.running(run), "stacks").ranks
    groups = group_stacks(ranks, every_thread=everything or as_json)
    print_json(groups) if as_json else click.echo(render_stacks(groups, screen.columns(), every_frame=everything))


@command
@run_argument
def stop(run: str | None, as_json: bool) -> None:
    """RUN is a run's id or its beginning; the default is your only running job. Returns once the job is gone."""
    record = jobs.running(run)
    if launcher := jobs.suspended_launcher(record):
        linux.send_signal(launcher, signal.SIGCONT)
    jobs.require_answer(record, "stop")
    while record.state == "running":
        time.sleep(0.02)
    final = jobs.load_report(record)
    if as_json:
        print_json(
            {"run_id": record.info.run_id, "verdict": final and final.verdict, "exit_code": final and final.exit_code}
        )
    else:
        click.echo(f"Run {record.info.run_id} has stopped.")
