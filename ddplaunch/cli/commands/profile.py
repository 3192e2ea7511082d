"""`profile`: where a running job's time goes, line by line."""

import os

import click

from ...durations import format_duration
from ...errors import LaunchError
from ...protocol.control import Request
from ...render import screen
from ...render.profile import as_speedscope, group_profiles, render_profile
from ...runs.records import write_json
from .. import values
from . import jobs
from .base import command, print_json, run_argument

_LONGEST = 300


@command
@run_argument
@click.option(
    "--seconds",
    "--duration",
    "-d",
    type=values.Parsed("TIME", values.positive_duration),
    default="5",
    metavar="TIME",
    help="How long to sample, up to 5m. Default: 5s.",
)
@click.option(
    "--output", "-o", type=click.Path(dir_okay=False), metavar="PATH", help="Also write a file for speedscope."
)
def profile(run: str | None, seconds: float, output: str | None, as_json: bool) -> None:
    """RUN is a run's name, its id or that id's beginning; the default is your only running job."""
    if seconds > _LONGEST:
        raise click.UsageError(f"--seconds can be at most {_LONGEST}")
    path = os.path.abspath(os.path.expanduser(output)) if output else None
    if path and not os.access(path if os.path.exists(path) else os.path.dirname(path), os.W_OK):
        raise LaunchError(f"--output {output} cannot be written: its folder is missing or read-only")
    record = jobs.running(run)
    click.echo(f"Sampling run {record.info.run_id} for {format_duration(seconds)}.", err=True)
    answer = jobs.require_answer(record, Request("profile", whole_job=True, seconds=seconds))
    groups = group_profiles(answer.profiles)
    if as_json:
        print_json(groups)
    else:
        click.echo(render_profile(groups, screen.columns()))
    if path:
        try:
            write_json(path, as_speedscope(answer.profiles, seconds))
        except OSError as error:
            raise LaunchError(f"--output {output} cannot be written: {error.strerror}", 1) from None
