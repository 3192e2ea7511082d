"""Finding a run by its id, and asking it questions while it runs."""

import os
import select
import time
from collections.abc import Sequence
from dataclasses import replace

import click

from ...errors import LaunchError
from ...protocol.codec import decode, loads
from ...protocol.control import Answer, RankProfile, RankStacks, RankStatus, Request, Status
from ...protocol.source_lines import SourceLines
from ...protocol.time_split import Profile
from ...protocol.wire import Channel
from ...reaper import linux
from ...render.command_lines import short_command
from ...render.last_screen import render
from ...runs.records import DamagedRecord, RunRecord, load_all, read_json, runs_folder
from ...runs.report import Report

NOT_THERE = 1
_SILENT = "no answer from its node"


def say_skipped(problem: object) -> None:
    click.echo(f"ddplaunch: skipped: {problem}", err=True)


def all_records() -> list[RunRecord]:
    records, problems = load_all()
    for problem in problems:
        say_skipped(problem)
    return records


def by_end(records: Sequence[RunRecord]) -> list[RunRecord]:
    """Sort the runs: running ones first, the last to start on top; then the others, the last to end on top."""
    live = [record for record in records if record.state == "running"]
    others = [record for record in records if record not in live]
    return live + sorted(others, key=lambda record: record.ended, reverse=True)


def command_of(record: RunRecord, beside: Sequence[RunRecord], width: int) -> str:
    return short_command(record.info.command[1:], [other.info.command[1:] for other in beside], width)


def _choices(records: Sequence[RunRecord]) -> str:
    return "".join(f"\n  {record.info.run_id}  {command_of(record, records[:10], 70)}" for record in records[:10])


def find(word: str) -> RunRecord:
    """Find a run by id, else name, else the beginning of its id. Of namesakes, take the running one or the latest."""
    records, prefix = all_records(), word.strip().lower()
    named = [record for record in records if record.info.name.lower() == prefix]
    named = [record for record in named if record.info.name == word.strip()] or named
    matches = [record for record in records if record.info.run_id == prefix]
    matches = matches or [record for record in named if record.state == "running"] or named[:1]
    matches = matches or [record for record in records if record.info.run_id.startswith(prefix)]
    if not matches and prefix.isalnum() and os.path.isdir(runs_folder() / prefix):
        return RunRecord.load(runs_folder() / prefix)  # loading it raises an error that says how it is damaged
    if not matches:
        raise LaunchError(
            f"no run has an id that starts with {word!r}, or that name; `ddplaunch ps` lists them", NOT_THERE
        )
    if len(matches) > 1:
        raise LaunchError(f"{word!r} fits several runs; give the id of one:{_choices(matches)}")
    return matches[0]


def latest(*, finished: bool) -> RunRecord:
    records = by_end(all_records())
    for record in records:
        try:
            if not finished or record.state == "lost" or load_report(record):
                return record
        except DamagedRecord as problem:
            say_skipped(problem)
    if not records:
        raise LaunchError("there are no runs yet" if not load_all()[1] else "no run's record can be read", NOT_THERE)
    return records[0]


def running(prefix: str | None) -> RunRecord:
    if prefix:
        record = find(prefix)
        if record.state == "elsewhere":
            raise LaunchError(f"run {record.info.run_id} is on {record.info.host}; run this command there", NOT_THERE)
        if record.state != "running":
            raise LaunchError(
                f"run {record.info.run_id} is over; see: ddplaunch report {record.info.run_id}", NOT_THERE
            )
        return record
    found = [record for record in all_records() if record.state == "running"]
    if not found:
        raise LaunchError("no job of yours is running on this host", NOT_THERE)
    if len(found) > 1:
        raise LaunchError(f"several jobs are running; give an id:{_choices(found)}")
    return found[0]


def load_report(record: RunRecord, *, so_far: bool = False) -> Report | None:
    path = record.attempts_path if so_far else record.report_path
    if not os.path.exists(path):
        return None
    data = read_json(path, Report)
    try:
        report = decode(Report, data)
        render(report)  # values of the right types may still make no sense together
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        raise DamagedRecord(f"{path} is damaged (its values do not fit together)") from None
    return report


def ask(record: RunRecord, request: Request, timeout: float) -> Answer | None:
    """Return the launcher's answer, or None if it gives none because it is overloaded or has just ended."""
    try:
        channel = Channel.connect(record.info.socket, timeout)
    except (OSError, ValueError):  # a damaged record may name a path that no socket can have
        return None
    try:
        channel.send(request)
        deadline = time.monotonic() + timeout
        while not channel.closed and select.select([channel], [], [], max(deadline - time.monotonic(), 0))[0]:
            for answer in channel.receive():
                return _put_together(answer) if isinstance(answer, Answer) else None
        return None
    finally:
        channel.close()


def _put_together(whole: Answer) -> Answer:
    lines = SourceLines()
    for node in whole.nodes:
        silent = Answer(
            Status("", ranks=[RankStatus(rank, 0, doing=_SILENT) for rank in node.ranks]),
            [RankStacks(rank, note=_SILENT) for rank in node.ranks],
            [RankProfile(rank, Profile(), _SILENT) for rank in node.ranks],
        )
        part = loads(Answer, node.answer) if node.answer else silent
        if not node.is_remote:
            lines.learn(part)
        whole.ranks += part.ranks
        whole.profiles += part.profiles
        if whole.status and part.status:
            whole.status.ranks += (replace(rank, is_remote=node.is_remote) for rank in part.status.ranks)
    return lines.put_into(whole)


def suspended_launcher(record: RunRecord) -> linux.Process | None:
    """Return the launcher's process if it is suspended. The caller must know that the run is still running."""
    launcher = linux.describe(record.info.pid)
    return launcher if launcher and launcher.state == "T" else None


def require_answer(record: RunRecord, request: Request) -> Answer:
    name = f"run {record.info.run_id} (pid {record.info.pid})"
    if suspended_launcher(record):
        raise LaunchError(f"{name} is suspended; continue it with fg or bg", NOT_THERE)
    if (answer := ask(record, request, timeout=10.0 + request.seconds)) is None:
        raise LaunchError(f"{name} does not answer", NOT_THERE)
    return answer


def status_of(record: RunRecord, timeout: float = 1.0, *, whole_job: bool = False) -> Status | None:
    if suspended_launcher(record):
        return Status("suspended")
    answer = ask(record, Request("status", whole_job), timeout)
    return answer.status if answer else None
