"""What the commands share: `--json`, their help, and the RUN argument."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import click

from .. import values
from ..command_names import COMMANDS
from . import jobs

Function = TypeVar("Function", bound=Callable[..., Any])
NUMBER = values.Parsed("N", values.whole_number(0, 10**9))  # of a rank or an attempt


def command(function: Callable[..., int | None]) -> click.Command:
    with_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")(function)
    return click.command(help=f"{COMMANDS[function.__name__]}\n\n{function.__doc__ or ''}")(with_json)


def run_argument(function: Function) -> Function:
    def complete(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[str]:
        known = (word for record in jobs.all_records() for word in (record.info.name, record.info.run_id))
        return [word for word in dict.fromkeys(known) if word and word.startswith(incomplete)]

    def check(ctx: click.Context, param: click.Parameter, run: str | None) -> str | None:
        if run is not None and not run.strip():  # an unset variable must not come to mean "my running job"
            raise click.UsageError("the run's id is empty; `ddplaunch ps` lists them")
        return run

    return click.argument("run", required=False, shell_complete=complete, callback=check)(function)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, default=vars, indent=1))
