"""`doctor`."""

import os
import sys

import click

from ...job.checks import find_executable
from ...render import tables
from .. import values
from ..options import gpu_selection
from .base import command, print_json


@command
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
    from ...gpu.doctor import examine
    from ..hardware import find_visible

    python = find_executable(os.path.expanduser(python), "the interpreter") if python else sys.executable
    announce = (lambda text: click.echo(f"{text}...", err=True)) if sys.stderr.isatty() else (lambda text: None)
    diagnosis = examine(find_visible(gpus), ",".join(gpus or []), python, timeout, announce)
    print_json(diagnosis) if as_json else tables.print_diagnosis(diagnosis)
    return int(not diagnosis.healthy)
