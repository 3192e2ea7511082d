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
from .ledger import Change, is_within
from .plan import Outcome, Plan, is_good_alone, last_checkpoints, plan

_CLOCK_TICK = 0.02  # a file's time comes from a coarse clock
_CLOSED_WITHIN = 2.0  # a file that the script has opened is written to once more after its save
_ABANDONED_AFTER = 60.0
# Neither `step*`, `*.pt` nor `checkpoint-*` matches a name between these.
_RUINED_NAME, _NEWER_NAME = ("nan-", ".ruined"), ("newer-", ".set-aside")


@dataclass
class Settled:
    put_back: list[str] = field(default_factory=list)
    set_aside: list[str] = field(default_factory=list)
    left_beside: dict[str, str] = field(default_factory=dict)  # what could or should not go back, by its old name
    was_cut_short: list[str] = field(default_factory=list)
    last: facts.LastCheckpoint | None = None

    @property
    def facts(self) -> list[Fact]:
        said: list[Fact] = []
        if self.put_back or self.set_aside:
            said.append(facts.FilesPutBack(self.put_back, self.set_aside, self.was_cut_short))
        if self.left_beside:
            said.append(facts.FilesKept(self.left_beside))
        return said


def _is_incomplete(change: Change) -> bool:
    if change.old_metadata is not None:
        return formats.metadata_version(change.path) in ([], change.old_metadata)
    return change.content != "side" and formats.is_cut_short(change.path)


def settle(folder: str, outcome: Outcome) -> Settled:
    ledgers = ledger.read_all(folder)
    changes = [change for each in ledgers for change in each.changes]
    cut_paths = {change.path for change in changes if _is_incomplete(change)}
    decided, settled = plan(ledgers, outcome, cut_paths), Settled()
    if outcome.ending == "finished":
        # The script has chosen its files, so they stay. But nothing else may be left of its last good weights.
        _leave_beside([each for each in decided.ruined.values() if each.content not in ("side", "older")], settled)
    else:
        _take_back(decided, cut_paths, settled)
    for change in changes:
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
        files = sorted(formats.files_in(path)) if os.path.isdir(path) else [path]
        return [(status.st_size, status.st_mtime_ns) for status in map(os.lstat, files)] + _bytes_of_small(path)
    return None


def _bytes_of_small(path: str) -> list[tuple[int, int]]:
    """Two small files of one size can be written within one tick of the clock, so their bytes are compared too."""
    if os.path.isfile(path) and os.path.getsize(path) < 1 << 20:
        with open(path, "rb") as file:
            return [(0, hash(file.read()))]
    return []


def _take_back(decided: Plan, cut_paths: set[str], settled: Settled) -> None:
    changes = [*decided.cut_short.values(), *decided.ruined.values()]
    kept = [_identity(change.kept) for change in changes if change.kept]
    done: list[str] = []
    for change in sorted(changes, key=lambda change: (not change.kept, len(change.path))):
        if any(is_within(change.path, folder) for folder in done) or _is_unchanged(change):
            continue
        name = _RUINED_NAME if change.path in decided.ruined else _NEWER_NAME
        try:
            if change.kept and os.path.lexists(change.kept):
                if any(is_within(change.path, cut) for cut in cut_paths):
                    settled.was_cut_short.append(change.path)
                    shelf.discard(change.path)
                elif change.content == "older" and _identity(change.path) in kept:  # it goes back to its own name
                    shelf.discard(change.path)
                _set_aside(change.path, name, settled)
                shelf.put_back(change.kept, change.path)
                settled.put_back.append(change.path)
                done.append(change.path)
            elif unit := _new_and_ruined(change, decided):
                _set_aside(unit, name, settled)
                done.append(unit)
        except OSError:
            _leave_beside([change], settled)


def _set_aside(path: str, name: tuple[str, str], settled: Settled) -> None:
    with contextlib.suppress(FileNotFoundError):
        aside = shelf.unused_name(path, *name)
        os.rename(path, aside)
        settled.set_aside.append(aside)


def _new_and_ruined(change: Change, decided: Plan) -> str:
    """What a resume would pick: the file, or the step's own folder around it, such as `checkpoint-500`."""
    if change.content in ("older", "side", "gone") or not formats.is_checkpoint(change.path):
        return ""
    needed = [os.getcwd(), *(each.path for each in decided.standing if each.content != "gone")]
    needed += [each.path for each in (*decided.ruined.values(), *decided.cut_short.values()) if each.kept]
    for unit in (os.path.dirname(change.path), change.path):
        times = (os.lstat(path).st_mtime for path in formats.files_in(unit))
        is_all_new = all(time >= change.step_began - _CLOCK_TICK for time in times)
        is_one_step = len({each.step for each in decided.ruined.values() if is_within(each.path, unit)}) == 1
        is_numbered = any(map(str.isdigit, os.path.basename(unit)))
        is_needed = any(is_within(path, unit) for path in needed if path != change.path)
        is_ruined = not is_good_alone(change) if unit == change.path else is_all_new and is_one_step and is_numbered
        if is_ruined and not is_needed:
            return unit
    return ""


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
    changes = [change for each in ledgers for change in each.changes]
    cut_paths = {change.path for change in changes if _is_incomplete(change)}
    if not is_over and any(time.time() - os.path.getmtime(path) < _ABANDONED_AFTER for path in cut_paths):
        return {}
    decided = plan(ledgers, Outcome("stopped", minds_nan=is_over), cut_paths)
    needed = [*decided.ruined.values(), *decided.cut_short.values()] if is_over or cut_paths else []
    found = {each.path: each.kept for each in needed if each.kept and os.path.lexists(each.kept)}
    if is_over and not found:
        settle(folder, Outcome("finished", minds_nan=False))
    return found
