"""What the runs of `--smoke` and `--check` are told, and what they tell. Both go through files in a private folder."""

import math
import os
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

from .codec import dumps, loads
from .frames import Frame

UPDATES = 20  # the updates of a smoke test
UNLIMITED = 10**9  # stands for `max_steps` where the ranks say themselves when they have done enough
# In a run's folder: a rank's wish that the files be kept as they are, what was held back, and a refused thread's stack.
KEEP_FILE, HELD_BACK_FILE, LINE_FILE = "keep", "held-back", "line"
LINE_SIGNAL = signal.SIGRTMIN + 12  # asks for that stack
RowState = Literal["ok", "differs", "found", "failed", "stopped", "interrupted", "cannot tell", "not run"]
Record = TypeVar("Record")


@dataclass
class Plan:
    """What the ranks of one run are told to do."""

    tmp: str = ""  # the sandbox's TMPDIR; none under --no-sandbox
    real_devices: dict[str, int] = field(default_factory=dict)  # device numbers of folders that the sandbox has moved
    cuts_above: int | None = None  # epochs of more batches are cut short
    past_epochs: int = 0  # if not 0, the run goes on until the next epoch after so many has made an update
    ranks: int = 0  # the ranks of this run, under --check
    real_ranks: int = 0  # the ranks that the user trains on; 0 if unknown
    check: str = ""
    role: str = ""  # this run's role in that check's experiment
    shared_folder: str = ""  # the folder that all runs of that check share
    awaited_paths: list[str] = field(default_factory=list)
    tried_paths: list[str] = field(default_factory=list)  # saves of these, under any number, are not awaited


@dataclass
class Cycle:
    """What one rank has run."""

    updates: int = 0
    limit: int = 0  # the limit on updates, as far as it is known yet
    batches: int = 0
    backwards: int = 0
    epochs: int = 0  # the epochs that were trained on
    evaluations: int = 0
    saves: int = 0
    has_cut: bool = False
    has_cut_a_stream: bool = False  # a stream, which may have no end, was cut short
    was_ended_by_a_cut: bool = False  # the StopIteration of a short epoch was not caught
    caught: str = ""  # the latest exception that the script has caught before any update, with its line
    caught_where: str = ""
    missed: str = ""  # the upload that it was reading back when it failed
    has_saved_over: bool = False  # it saved after the files were to be kept, which needs the sandbox
    trained_at: float = math.inf  # when its first backward pass began, as a file's time
    cut_at: float = math.inf  # when the first pass that was cut short began, as a file's time
    calls_set_epoch: bool = False
    spawns: bool = False  # the script starts workers of its own, and has no group itself


@dataclass
class Row:
    """One row of the table that a check ends with."""

    name: str
    state: RowState
    text: str
    frame: Frame | None = None
    details: list[str] = field(default_factory=list)


@dataclass
class Rehearsal:
    """What the report says of a rehearsal."""

    epochs: int = 0
    evaluations: int = 0
    saves: int = 0
    has_cut: bool = False
    failed_when_cut: str = ""  # how the run failed with short epochs, if it then passed with whole ones
    restored: list[str] = field(default_factory=list)  # only in earlier releases' reports
    made: list[str] = field(default_factory=list)  # only in earlier releases' reports
    rows: list[Row] = field(default_factory=list)
    unconfirmed: str = ""  # the time after which the run with whole epochs was given up
    left: list[str] = field(default_factory=list)  # paths that it has made, and that another process has used
    held_back: list[str] = field(default_factory=list)
    is_unprotected: bool = False
    is_first_job: bool = False  # this was the first job of a command whose rest was not run


def write(folder: str, name: str, record: object) -> None:
    """Write the record whole or not at all, since a rank may be stopped at any moment."""
    draft = Path(folder, f"{name}.{os.getpid()}.new")
    draft.write_text(dumps(record))
    draft.replace(Path(folder, f"{name}.json"))


def read(folder: str, name: str, kind: type[Record]) -> Record | None:
    path = Path(folder, f"{name}.json")
    return loads(kind, path.read_text()) if path.exists() else None


def read_all(folder: str, name: str, kind: type[Record]) -> dict[int, Record]:
    """Return the records that were written as `name-RANK`, by rank."""
    found = {int(path.stem.rpartition("-")[2]): path for path in Path(folder).glob(f"{name}-*.json")}
    return {rank: loads(kind, found[rank].read_text()) for rank in sorted(found)}
