"""What the runs of `--smoke` and `--check` are told, and what they tell. Both go through files in a private folder."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol, TypeVar

from .checks import Outcome
from .codec import dumps, loads
from .frames import Frame

UPDATES = 20  # of a smoke test
UNLIMITED = 10**9  # as `max_steps`, where the ranks say themselves when they have done enough
RowState = Literal["ok", "differs", "found", "failed", "stopped", "interrupted", "cannot tell", "not run"]
Record = TypeVar("Record")


@dataclass
class Plan:
    """For one run."""

    undo_folder: str = ""
    cuts_above: int | None = None  # epochs of more batches are cut short
    past_epochs: int = 0  # if not 0, the run goes on until the next epoch after so many has made an update
    ranks: int = 0  # of this run, under --check
    real_ranks: int = 0  # that the user trains on; 0 if unknown
    check: str = ""
    role: str = ""  # in that check's experiment
    shared_folder: str = ""  # by the runs of that check
    awaited_paths: list[str] = field(default_factory=list)
    tried_paths: list[str] = field(default_factory=list)  # saves of these, under any number, are not awaited


@dataclass
class Cycle:
    """What one rank has run."""

    epochs: int = 0  # that were trained on
    evaluations: int = 0
    saves: int = 0
    has_cut: bool = False
    has_cut_a_stream: bool = False  # which may have no end
    calls_set_epoch: bool = False
    spawns: bool = False  # workers of its own, and has no group itself


@dataclass
class Row:
    """Of the table that a check ends with."""

    name: str
    state: RowState
    text: str
    frame: Frame | None = None
    details: list[str] = field(default_factory=list)


@dataclass
class Rehearsal:
    """In the report."""

    epochs: int = 0
    evaluations: int = 0
    saves: int = 0
    has_cut: bool = False
    failed_when_cut: str = ""  # how, if it then passed with whole epochs
    restored: list[str] = field(default_factory=list)  # files
    made: list[str] = field(default_factory=list)  # checkpoints that are still there
    rows: list[Row] = field(default_factory=list)


@dataclass
class Run:
    folder: str
    ending: Literal["ok", "failed", "out_of_time"]
    summary: str
    cycle: Cycle


@dataclass
class Result:
    outcome: Outcome
    frame: Frame | None = None
    details: list[str] = field(default_factory=list)  # for its row


class Runner(Protocol):
    """What a check's experiment may do."""

    real_ranks: int  # that the user trains on; 0 if unknown
    restart_arguments: tuple[str, ...]

    def new_folder(self) -> str: ...
    def say(self, text: str) -> None: ...
    def run(self, plan: Plan, *, ranks: int = 0, resumes: bool = False, is_bounded: bool = False) -> Run: ...
    def undo(self) -> None: ...
    def fail(self, when: str = "") -> None:
        """Does not return: the last run's failure is the verdict."""


def write(folder: str, name: str, record: object) -> None:
    """Whole or not at all, since a rank may be stopped at any moment."""
    draft = Path(folder, f"{name}.{os.getpid()}.new")
    draft.write_text(dumps(record))
    draft.replace(Path(folder, f"{name}.json"))


def read(folder: str, name: str, kind: type[Record]) -> Record | None:
    path = Path(folder, f"{name}.json")
    return loads(kind, path.read_text()) if path.exists() else None


def read_all(folder: str, name: str, kind: type[Record]) -> dict[int, Record]:
    """Those that were written as `name-RANK`, by rank."""
    found = {int(path.stem.rpartition("-")[2]): path for path in Path(folder).glob(f"{name}-*.json")}
    return {rank: loads(kind, found[rank].read_text()) for rank in sorted(found)}
