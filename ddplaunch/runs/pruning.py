"""Removes the records of the jobs that ended longest ago. In a shared home, a job has a record for each node."""

import contextlib
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .records import RunRecord, load_all, runs_folder
from .slices import slices_folder

KEPT_RUNS, KEPT_BYTES = 100, 1 << 30
_DAY = 86400.0
_SILENT_FOR, _SLICES_KEPT_FOR = 7 * _DAY, 60 * _DAY  # a launcher that runs writes to its journal every few seconds
_TURN = 600


@dataclass(frozen=True)
class PastRun:
    folder: Path
    ended: float
    size: int
    started: float = 0.0
    meeting: str = ""


def by_job(runs: Sequence[PastRun]) -> list[list[PastRun]]:
    """Group the runs, the last job to end first. Launchers that were to meet in one place at one time are one job."""
    jobs: list[list[PastRun]] = []
    meeting, ended = "", 0.0
    for run in sorted(runs, key=lambda run: (run.meeting, run.started)):
        if not (meeting and run.meeting == meeting and run.started <= ended):
            jobs.append([])
            meeting, ended = run.meeting, run.ended
        jobs[-1].append(run)
        ended = max(ended, run.ended)
    return sorted(jobs, key=lambda job: max(run.ended for run in job), reverse=True)


def surplus(runs: Sequence[PastRun], kept_jobs: int, kept_bytes: int) -> list[PastRun]:
    """Return the runs of the jobs beyond either limit. A job counts with its largest record, and the latest stays."""
    jobs, total = by_job(runs), 0
    for position, job in enumerate(jobs):
        total += max(run.size for run in job)
        if position and (position >= kept_jobs or total > kept_bytes):
            return [run for older in jobs[position:] for run in older]
    return []


def too_bulky(runs: Sequence[PastRun], kept_bytes: int) -> list[PastRun]:
    """Return the runs that lose their logs: the records which `surplus` does not count have a limit of their own."""
    bulky, total = [], 0
    for position, job in enumerate(by_job(runs)):
        others = sorted(job, key=lambda run: run.size)[:-1]
        total += sum(run.size for run in others)
        if position and total > kept_bytes:
            bulky += [run for run in others if run.size]
    return bulky


def _has_expired(record: RunRecord) -> bool:
    """Only its own host can tell that a run was killed, and nothing may ever be launched there again."""
    return record.state == "elsewhere" and time.time() - record.ended > _SILENT_FOR


def _past_runs(records: Sequence[RunRecord]) -> list[PastRun]:
    """Return the runs whose launcher has gone. One still has work to do after it has written its report."""
    runs = []
    for record in records:
        with contextlib.suppress(OSError):  # another launch may be removing it
            if (record.is_over or _has_expired(record)) and not record.has_live_launcher:
                size = sum(file.stat().st_size for file in record.growing_files())
                runs.append(PastRun(record.folder, record.ended, size, record.info.started, record.info.meeting))
    return runs


def _takes_turn() -> bool:
    """True for one launcher in ten minutes, so that a job's nodes do not all read every record in their shared home."""
    turn = runs_folder().with_name(f"pruned-{int(time.time() / _TURN)}")
    try:
        turn.mkdir()
        for earlier in set(turn.parent.glob("pruned-*")) - {turn}:
            earlier.rmdir()
    except OSError:
        return False
    return True


def prune(*, has_peers: bool = False) -> None:
    if has_peers and not _takes_turn():
        return
    trash, records = runs_folder().with_name("trash"), {record.folder: record for record in load_all()[0]}
    runs = _past_runs(list(records.values()))
    for run in surplus(runs, KEPT_RUNS, KEPT_BYTES):
        with contextlib.suppress(OSError):
            # Moved first: this may be cut off, and half a record would pass for a damaged one.
            trash.mkdir(mode=0o700, exist_ok=True)
            run.folder.rename(trash / run.folder.name)
    shutil.rmtree(trash, ignore_errors=True)
    with contextlib.suppress(OSError):
        for run in too_bulky(runs, KEPT_BYTES):
            for file in records[run.folder].growing_files():
                file.unlink()
        for file in slices_folder().iterdir():
            if time.time() - file.stat().st_mtime > _SLICES_KEPT_FOR:
                file.unlink()
