"""Once an attempt's processes are gone: puts back what must go back, discards the rest, and says what it has done."""

import contextlib
import os
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..protocol import facts
from ..protocol.observations import Fact
from . import formats, ledger, shelf
from .ledger import Change, Ledger, changes_in, is_within
from .plan import Outcome, Plan, is_good_alone, last_checkpoints, plan

_CLOSED_WITHIN = 2.0  # a file that the script has opened is written to once more after its save
_ABANDONED_AFTER = 60.0
# Neither `step*`, `*.pt` nor `checkpoint-*` matches a name between these.
_RUINED_NAME, _CUT_NAME, _NEWER_NAME = ("nan-", ".ruined"), ("cut-", ".incomplete"), ("newer-", ".set-aside")


@dataclass
class Settled:
    put_back: list[str] = field(default_factory=list)
    set_aside: list[str] = field(default_factory=list)
    left_beside: dict[str, str] = field(default_factory=dict)  # what could or should not go back, by its old name
    was_cut_short: list[str] = field(default_factory=list)
    is_after_nan: bool = False
    last: facts.LastCheckpoint | None = None

    @property
    def facts(self) -> list[Fact]:
        said: list[Fact] = []
        if self.put_back or self.set_aside:
            said.append(facts.FilesPutBack(self.put_back, self.set_aside, self.was_cut_short, self.is_after_nan))
        if self.left_beside:
            said.append(facts.FilesKept(self.left_beside))
        return said


def _is_incomplete(change: Change) -> bool:
    if change.old_metadata is not None:
        return formats.lacks_new_metadata(change.path, change.old_metadata)
    return change.content != "side" and formats.is_cut_short(change.path)


def _cut_paths(ledgers: Sequence[Ledger]) -> set[str]:
    return {change.path for change in changes_in(ledgers) if _is_incomplete(change)}


def settle(folder: str, outcome: Outcome) -> Settled:
    ledgers = ledger.read_all(folder)
    cut_paths = _cut_paths(ledgers)
    decided, settled = plan(ledgers, outcome, cut_paths), Settled()
    if outcome.ending == "finished":
        # The script has chosen its files, so they stay. But nothing else may be left of its last good weights.
        _leave_beside([each for each in decided.ruined.values() if each.content not in ("side", "older")], settled)
    else:
        _take_back(decided, cut_paths, settled)
    for change in changes_in(ledgers):
        if change.kept and change.kept not in settled.left_beside.values():
            shelf.discard(change.kept)
    if not any(is_within(kept, folder) for kept in settled.left_beside.values()):
        shutil.rmtree(folder, ignore_errors=True)
    settled.last = _last_checkpoint(decided.standing, outcome)
    return settled


def _leave_beside(changes: Sequence[Change], settled: Settled) -> None:
    for change in changes:
        if change.kept and os.path.lexists(change.kept) and not _is_unchanged(change):
            settled.left_beside[change.path] = change.kept
            with contextlib.suppress(OSError):
                beside = shelf.unused_name(change.path, suffix=shelf.BESIDE)
                shelf.put_back(change.kept, beside)
                settled.left_beside[change.path] = beside


def _is_unchanged(change: Change) -> bool:
    """The call that it was kept for has failed, or has only read it."""
    return bool(change.kept) and _identity(change.path) == _identity(change.kept)


def _identity(path: str) -> list[tuple[int, int]] | None:
    with contextlib.suppress(OSError):
        files = sorted(formats.files_at(path))
        return [(status.st_size, status.st_mtime_ns) for status in map(os.lstat, files)] + _bytes_of_small(path)
    return None


def _bytes_of_small(path: str) -> list[tuple[int, int]]:
    """Two small files of one size can be written within one tick of the clock, so their bytes are compared too."""
    if os.path.isfile(path) and os.path.getsize(path) < 1 << 20:
        with open(path, "rb") as file:
            return [(0, hash(file.read()))]
    return []


def _take_back(decided: Plan, cut_paths: set[str], settled: Settled) -> None:
    changes = decided.taken_back
    kept = [_identity(change.kept) for change in changes if change.kept]
    done: dict[str, int] = {}  # each path is as it was before that step
    for change in sorted(changes, key=lambda change: (not change.kept, len(change.path))):
        is_done = any(is_within(change.path, path) and change.step >= step for path, step in done.items())
        if is_done or _is_unchanged(change):
            continue
        is_ruined, is_cut = change.path in decided.ruined, any(is_within(change.path, cut) for cut in cut_paths)
        name = _RUINED_NAME if is_ruined else _CUT_NAME if is_cut else _NEWER_NAME
        try:
            if change.kept and os.path.lexists(change.kept):
                # An older file that was renamed to here goes back to its own name.
                if is_cut or (change.content == "older" and _identity(change.path) in kept):
                    shelf.discard(change.path)
                _set_aside(change.path, name, settled)
                shelf.put_back(change.kept, change.path)
                settled.put_back.append(change.path)
                done[change.path] = change.step
            elif unit := _new_and_bad(change, decided, is_cut=is_cut):
                _set_aside(unit, name, settled)
                settled.put_back = [path for path in settled.put_back if not is_within(path, unit)]
                done[unit] = 0
            else:
                continue
            settled.was_cut_short += [change.path] if is_cut else []
            settled.is_after_nan |= is_ruined
        except OSError:
            _leave_beside([change], settled)


def _set_aside(path: str, name: tuple[str, str], settled: Settled) -> None:
    with contextlib.suppress(FileNotFoundError):
        aside = shelf.unused_name(path, *name)
        os.rename(path, aside)
        settled.set_aside.append(aside)


def _new_and_bad(change: Change, decided: Plan, *, is_cut: bool) -> str:
    """What a resume would pick: the step's own folder around the file, such as `checkpoint-500`, or else the file."""
    if change.content in ("older", "side", "gone") or not os.path.lexists(change.path):
        return ""
    # The script may have been stopped while it was removing the folder, and a resume would pick what is left of it.
    is_new_folder = os.path.isdir(change.path) and formats.is_all_written_since(change.path, change.step_began)
    if not (is_cut or is_new_folder or formats.is_checkpoint(change.path)):
        return ""
    if change.kept and not formats.is_all_written_since(change.path, change.step_began):  # the rank has put it back
        return ""
    bad = decided.taken_back
    others = [each for each in decided.standing if each.content != "gone" and each.step != change.step]
    others += [each for each in bad if each.kept and each.step <= change.step]
    needed = [os.getcwd(), *(each.path for each in others if each.path != change.path)]
    folder = os.path.dirname(change.path)
    steps_in_folder = {each.step for each in bad if is_within(each.path, folder) and each.content != "gone"}
    is_one_step = steps_in_folder == {change.step}
    is_numbered = any(map(str.isdigit, os.path.basename(folder)))
    units = [folder] if is_one_step and is_numbered and formats.is_all_written_since(folder, change.step_began) else []
    units += [change.path] if is_cut or not is_good_alone(change) else []
    return next((unit for unit in units if not any(is_within(path, unit) for path in needed)), "")


def _last_checkpoint(standing: Sequence[Change], outcome: Outcome) -> facts.LastCheckpoint | None:
    for change, is_good in last_checkpoints(standing, outcome):
        if formats.is_checkpoint(change.path) and not _is_incomplete(change):
            is_untouched = (
                os.path.isdir(change.path) or os.path.getmtime(change.path) < change.saved_at + _CLOSED_WITHIN
            )
            kind = facts.LastGoodCheckpoint if is_good and is_untouched else facts.LastCheckpoint
            return kind(change.path, change.step, change.update)
    return None


def left_behind(folder: str, *, is_over: bool) -> dict[str, str]:
    """For a run that has not settled: where the files are that its user may need, by their old names.

    If the run `is_over`, what nobody will need is discarded. If that is unknown, only an abandoned write counts.
    """
    ledgers = ledger.read_all(folder)
    cut_paths = _cut_paths(ledgers)
    if not is_over and any(time.time() - os.path.getmtime(path) < _ABANDONED_AFTER for path in cut_paths):
        return {}
    decided = plan(ledgers, Outcome("stopped", minds_nan=is_over), cut_paths)
    needed = decided.taken_back if is_over or cut_paths else []
    found = {each.path: each.kept for each in needed if each.kept and os.path.lexists(each.kept)}
    if is_over and not found:
        settle(folder, Outcome("finished", minds_nan=False))
    return found
