"""`report`: what is kept of a past run."""

import click

from ...errors import LaunchError
from ...protocol.control import RankStacks
from ...render import screen
from ...render.last_screen import render
from ...render.stack_groups import group_stacks, render_stacks
from ...render.tables import describe_run
from ...runs.logs import LogReader
from ...runs.records import RunRecord, read_json
from ...runs.report import Report
from ...words import number_ranges
from . import jobs
from .base import NUMBER, command, print_json, run_argument
from .logs import checked_attempt


@command
@run_argument
@click.option("--stacks", "with_stacks", is_flag=True, help="Add the stacks that were taken at the end.")
@click.option("--log", "--rank", "rank", type=NUMBER, metavar="RANK", help="Print that rank's output instead.")
@click.option("--attempt", type=NUMBER, metavar="N", help="That attempt's verdict or log, from 0. Default: the last.")
def report(run: str | None, with_stacks: bool, rank: int | None, attempt: int | None, as_json: bool) -> None:
    """RUN is a run's name, its id or that id's beginning; the default is the latest run."""
    if with_stacks and rank is not None:
        raise click.UsageError("--stacks and --log exclude each other")
    record = jobs.find(run) if run else jobs.latest(finished=rank is None)
    if rank is not None:
        _print_log(record, rank, attempt, as_json)
        return
    state = record.state  # before the report is looked for, since the run may end at any moment
    final = jobs.load_report(record)
    if final is None and (earlier := jobs.load_report(record, so_far=True)):
        _print_attempts_so_far(earlier, attempt, as_json)
        return
    if final is None:
        why = {
            "running": "is still running",
            "finished": "has just been pruned",
            "lost": "lost its launcher",
            "elsewhere": f"has not ended on {record.info.host}",
        }
        text = f"run {record.info.run_id} {why[state]}, so it has no report; try `ddplaunch logs`"
        raise LaunchError(text, jobs.NOT_THERE)
    if attempt is not None and attempt not in [last.attempt for last in final.attempts[-1:]]:
        if with_stacks:
            raise click.UsageError("stacks are kept for the last attempt only; an earlier verdict has each rank's line")
        _print_earlier_attempt(final, attempt, as_json)
        return
    if as_json:
        print_json(read_json(record.report_path, Report))
        return
    click.echo(render(final, screen.columns(), screen.wants_colour(1), footer=False))
    click.echo("\n" + describe_run(record.info, final))
    if with_stacks:
        ranks = [
            RankStacks(rank.rank, rank.stacks, "" if rank.stacks else "ended before a stack was taken")
            for rank in final.ranks
        ]
        click.echo("\n" + render_stacks(group_stacks(ranks, every_thread=True), screen.columns(), every_frame=True))
    else:
        click.echo(f"  Add --stacks, or --log RANK. The files are in {record.folder}")


def _print_attempts_so_far(so_far: Report, number: int | None, as_json: bool) -> None:
    if number is not None:
        _print_earlier_attempt(so_far, number, as_json)
    elif as_json:
        print_json({"attempts": so_far.attempts})
    else:
        click.echo(f"Run {so_far.run_id} has no last verdict. Its earlier attempts:")
        for past in so_far.attempts:
            click.echo(f"\nAttempt {past.attempt}")
            _print_earlier_attempt(so_far, past.attempt, as_json=False)


def _print_earlier_attempt(final: Report, number: int, as_json: bool) -> None:
    found = next((attempt for attempt in final.attempts if attempt.attempt == number), None)
    if found is None:
        had = number_ranges(attempt.attempt for attempt in final.attempts) or "none"
        raise LaunchError(f"run {final.run_id} has no attempt {number}; it has {had}", jobs.NOT_THERE)
    if as_json:
        print_json(found)
    else:
        earlier = Report(found.verdict.exit_code, found.verdict, seconds=found.seconds)
        click.echo(render(earlier, screen.columns(), screen.wants_colour(1)))


def _print_log(record: RunRecord, rank: int, attempt: int | None, as_json: bool) -> None:
    data = LogReader(record.log_path(checked_attempt(record, attempt, rank), rank)).read()
    if as_json:
        print_json({"rank": rank, "log": data.decode(errors="replace")})
    else:
        click.echo(data, nl=False)
