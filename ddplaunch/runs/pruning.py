"""Removes the records of the runs that ended longest ago."""

import contextlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .records import load_all, runs_folder

KEPT_RUNS, KEPT_BYTES = 100, 1 << 30


@dataclass(frozen=True)
class PastRun:
    folder: Path
    ended: float
    size: int


def surplus(runs: Sequence[PastRun], kept_runs: int, kept_bytes: int) -> list[PastRun]:
    """Those beyond either limit. The last one to end stays, however large it is."""
    latest_first, total = sorted(runs, key=lambda run: run.ended, reverse=True), 0
    for position, run in enumerate(latest_first):
        total += run.size
        if position and (position >= kept_runs or total > kept_bytes):
            return latest_first[position:]
    return []


def _past_runs() -> list[PastRun]:
    """Only those that are known to be over. A launcher still has work to do after it has written its report."""
    runs = []
    for record in load_all()[0]:
        with contextlib.suppress(OSError):  # another launch may be removing it
            if record.is_over and not record.has_live_launcher:
                size = sum(file.stat().st_size for file in record.growing_files())
                runs.append(PastRun(record.folder, record.ended, size))
    return runs


def prune() -> None:
    trash = runs_folder().with_name("trash")
    for run in surplus(_past_runs(), KEPT_RUNS, KEPT_BYTES):
        with contextlib.suppress(OSError):
            # Moved first: this may be cut off, and half a record would pass for a damaged one.
            trash.mkdir(mode=0o700, exist_ok=True)
            run.folder.rename(trash / run.folder.name)
    shutil.rmtree(trash, ignore_errors=True)
