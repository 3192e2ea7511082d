"""`clean`: lists leftover ranks, asks, and ends them."""

import click

from ...render import tables
from ...words import count
from .base import command, print_json


@command
@click.option("--yes", "-y", is_flag=True, help="End them without asking.")
def clean(yes: bool, as_json: bool) -> int:
    """Lists them, and ends them once you confirm. Live jobs and other users' processes are never touched."""
    from ...reaper import leftovers

    found = leftovers.find()
    processes = count(len(found), "process")
    if found and not as_json:
        tables.print_leftovers(found)
    elif not as_json:
        click.echo("No leftover ranks.")
    if found and not yes and not as_json:
        try:
            yes = click.confirm(f"End {processes}?", err=True)
        except click.Abort:
            click.echo(err=True)
        if not yes:
            click.echo("Nothing was ended. Pass --yes to end them without a question.")
    survivors = leftovers.end(found) if yes else []
    if as_json:
        print_json({"leftovers": found, "ended": yes, "survivors": survivors})
    elif found and yes:
        click.echo(f"These would not die: {' '.join(map(str, survivors))}" if survivors else f"Ended {processes}.")
    return int(bool(survivors))
