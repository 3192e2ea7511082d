"""`logs`: what a run's ranks have printed."""

import time

import click

from ...errors import LaunchError
from ...runs.logs import LogReader, attempts_of, ranks_of
from ...runs.records import RunRecord
from ...words import name_ranks, number_ranges
from . import jobs
from .base import NUMBER, command, print_json, run_argument

_POLL = 0.2


@command
@run_argument
@click.option("--rank", "-r", type=NUMBER, metavar="N", help="Only that rank, without prefixes.")
@click.option("--attempt", type=NUMBER, metavar="N", help="That attempt, from 0. Default: the last.")
@click.option("--follow", "-f", is_flag=True, help="Go on until the job ends.")
def logs(run: str | None, rank: int | None, attempt: int | None, follow: bool, as_json: bool) -> None:
    """RUN is a run's name, its id or that id's beginning; the default is your only running job, or the latest run."""
    if follow and as_json:
        raise click.UsageError("--follow and --json exclude each other")
    running = [] if run else [record for record in jobs.all_records() if record.state == "running"]
    record = jobs.find(run) if run else running[0] if len(running) == 1 else jobs.latest(finished=False)
    while follow and record.state == "running" and not ranks_of(record, max(attempts_of(record), default=0)):
        time.sleep(_POLL)
    chosen = checked_attempt(record, attempt, rank)
    if as_json:
        ranks = [number for number in ranks_of(record, chosen) if rank in (None, number)]
        outputs = {number: LogReader(record.log_path(chosen, number)).read() for number in ranks}
        print_json([{"rank": number, "log": data.decode(errors="replace")} for number, data in outputs.items()])
        return
    while _print(record, chosen, rank, follow=follow) and attempt is None:
        chosen = min(later for later in attempts_of(record) if later > chosen)
        click.echo(f"ddplaunch: attempt {chosen}", err=True)


def checked_attempt(record: RunRecord, attempt: int | None, rank: int | None) -> int:
    name, attempts = f"run {record.info.run_id}", attempts_of(record)
    chosen = max(attempts, default=0) if attempt is None else attempt
    if not (ranks := ranks_of(record, chosen)):
        is_unknown = attempts and chosen not in attempts
        others = f" of attempt {chosen}; it has {number_ranges(attempts)}" if is_unknown else ""
        raise LaunchError(f"{name} has no output{others}", jobs.NOT_THERE)
    if rank is not None and rank not in ranks:
        raise LaunchError(
            f"{name} has no output of rank {rank}; this node had {name_ranks(ranks)}, in a record of its own",
            jobs.NOT_THERE,
        )
    return chosen


def _print(record: RunRecord, attempt: int, only_rank: int | None, *, follow: bool) -> bool:
    """Print one attempt's logs. Return True if they were followed until a later attempt began."""
    readers: dict[int, LogReader] = {}
    while True:
        has_successor = follow and max(attempts_of(record), default=0) > attempt
        is_last_look = not follow or has_successor or record.state != "running"
        if follow:
            time.sleep(_POLL)  # a job's last lines are written just after its report
        ranks = [rank for rank in ranks_of(record, attempt) if only_rank in (None, rank)]
        for rank in ranks:
            reader = readers.setdefault(rank, LogReader(record.log_path(attempt, rank)))
            data = reader.read(only_whole_lines=only_rank is None and not is_last_look)
            if only_rank is None and data:
                prefix = f"[{rank:>{len(str(ranks[-1]))}}] ".encode()
                data = prefix + data.removesuffix(b"\n").replace(b"\n", b"\n" + prefix) + b"\n"
            click.echo(data, nl=False)
        if is_last_look:
            return has_successor
