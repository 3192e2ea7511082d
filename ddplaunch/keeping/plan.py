"""Which steps' changes to checkpoints are taken back once an attempt is over. Pure: it looks at no file."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

from .ledger import Change, Ledger, changes_in, is_within

_WEIGHTS = ("good", "finite", "unknown")


@dataclass(frozen=True)
class Outcome:
    # "finished": every rank ran to its end. "stopped": anything else but `nan`, so a write may have been cut short.
    ending: Literal["finished", "nan", "stopped"]
    ruined_from: int | None = None  # by the verdict: the first step after which some rank's weights were not finite
    sound_until: int | None = None  # by the verdict: the last step before the loss began to run away
    minds_nan: bool = True  # not in a sweep, nor under --on-nan warn
    has_several_nodes: bool = False


@dataclass
class Plan:
    # For each path, the first of the changes that are taken back. What that one has kept goes back under the name.
    ruined: dict[str, Change] = field(default_factory=dict)
    cut_short: dict[str, Change] = field(default_factory=dict)
    standing: list[Change] = field(default_factory=list)

    @property
    def taken_back(self) -> list[Change]:
        return [*self.cut_short.values(), *self.ruined.values()]


def _may_be_spoilt(changes: Sequence[Change], outcome: Outcome) -> bool:
    """Of one step in which the weights were, or may have been, not finite."""
    contents = {change.content for change in changes}
    if any(change.is_shard for change in changes) and (outcome.has_several_nodes or "unknown" in contents):
        return True  # a shard that nobody here has checked
    if "good" in contents:  # such as a copy of the best weights so far
        return False
    return "unknown" in contents or ("gone" in contents and "finite" not in contents)


def is_good_alone(change: Change) -> bool:
    """A checked checkpoint that needs no other file, and so may stay when the rest of its step is taken back."""
    return change.content == "good" and not change.is_shard


def _ruined_steps(ledgers: Sequence[Ledger], by_step: dict[int, list[Change]], outcome: Outcome) -> set[int]:
    """One bad shard or file spoils all that the node's ranks wrote in that step."""
    known = [each for each in (outcome.ruined_from, *(ledger.ruined_from for ledger in ledgers)) if each is not None]
    if not (known and outcome.minds_nan):
        return set()
    since, seen_since = min(known), 0
    if outcome.ending != "nan":  # NaN weights that a finite loss has followed are ones that the script can do without
        finite_until = [ledger.finite_until for ledger in ledgers if ledger.ruined_from is not None]
        since = seen_since = max(since, min(finite_until, default=-1) + 1)
    return {
        step
        for step, changes in by_step.items()
        if (step >= since and _may_be_spoilt(changes, outcome))
        or (step >= seen_since and any(change.content == "ruined" for change in changes))
    }


def _cut_changes(changes: Sequence[Change], cut_paths: Collection[str]) -> list[Change]:
    """Of one step. If a cut file has an earlier version, its whole neighbours go back too: they are loaded together."""
    cut = [each for each in changes if each.path in cut_paths or each.is_put_back]
    folders = [each.path for each in cut if each.old_metadata is not None]
    folders += [
        os.path.dirname(each.path) for each in cut if each.old_metadata is None and (each.kept or each.is_put_back)
    ]
    with_them = (
        each
        for each in changes
        if (cut and each.content == "gone") or any(is_within(each.path, folder) for folder in folders)
    )
    return [*(each for each in with_them if each.kept), *(each for each in cut if each.path in cut_paths)]


def _removed_to_make_way(by_step: dict[int, list[Change]]) -> list[Change]:
    """The last checkpoint, if the job was stopped between deleting it and saving the next, as is its habit."""
    *earlier, last = by_step.values()
    saves = [each for step in earlier for each in step if each.content in _WEIGHTS]
    removals = [each for step in by_step.values() for each in step if each.content == "gone"]
    is_habit = any(each.was_removed and each.step == save.step for step in earlier for each in step for save in saves)
    is_none_left = all(
        any(is_within(save.path, each.path) and each.step >= save.step for each in removals) for save in saves
    )
    is_only_removing = all(each.content == "gone" for each in last)
    return [each for each in last if each.kept] if is_only_removing and is_habit and is_none_left else []


def _shards_without_peers(ledgers: Sequence[Ledger]) -> list[Change]:
    """The last step's changes, if some rank was stopped before it had begun to write its usual shard."""
    writers: dict[int, set[int]] = defaultdict(set)
    names: dict[int, set[str]] = defaultdict(set)
    for number, ledger in enumerate(ledgers):
        for change in ledger.changes:
            if change.content in _WEIGHTS and not is_good_alone(change):
                writers[change.step].add(number)
                names[change.step].add(re.sub(r"\d+", "", change.path))
    if len(writers) < 2:
        return []
    before, last = sorted(writers)[-2:]
    if not (writers[last] < writers[before] and names[last] <= names[before]):
        return []
    changes = [each for each in changes_in(ledgers) if each.step == last]
    return [each for each in changes if not is_good_alone(each)] if any(each.kept for each in changes) else []


def plan(ledgers: Sequence[Ledger], outcome: Outcome, cut_paths: Collection[str] = ()) -> Plan:
    """`cut_paths` are the files, and the folders of distributed saves, that are now incomplete."""
    changes = sorted(changes_in(ledgers), key=lambda change: change.step)
    by_step: dict[int, list[Change]] = defaultdict(list)
    for change in changes:
        by_step[change.step].append(change)
    ruined_steps, cut = _ruined_steps(ledgers, by_step, outcome), list[Change]()
    if outcome.ending != "finished" and changes:
        cut = _removed_to_make_way(by_step) + _shards_without_peers(ledgers)
        last_step_of = {change.path: change.step for change in changes}
        for step, own in by_step.items():
            cut += _cut_changes([each for each in own if last_step_of[each.path] == step], cut_paths)
    result = Plan()
    for change in changes:
        if change.is_put_back:
            continue
        if change.step in ruined_steps and not (change.kept and is_good_alone(change)):
            first = result.ruined.setdefault(change.path, change)
            if change.kept and not first.kept and first.step == change.step:  # another rank got there first
                result.ruined[change.path] = change
        elif any(change is each for each in cut):
            result.cut_short.setdefault(change.path, change)
        else:
            result.ruined.pop(change.path, None)  # a sound save has replaced the ruined one
            result.standing.append(change)
    return result


def last_checkpoints(standing: Sequence[Change], outcome: Outcome) -> list[tuple[Change, bool]]:
    """The saves to name, best first, each with whether it is known to be good."""
    latest = {change.path: change for change in standing if not change.has_failed}
    saves = [change for change in latest.values() if change.content in _WEIGHTS]

    def is_good(change: Change) -> bool:
        is_whole = not (change.is_shard and outcome.has_several_nodes)
        peers = {each.content for each in standing if (each.path, each.step) == (change.path, change.step)}
        is_early = outcome.sound_until is None or change.step <= outcome.sound_until
        return peers == {"good"} and is_whole and is_early

    def merit(change: Change) -> tuple[bool, int, bool, float]:
        # After a divergence, a later checkpoint is a worse one.
        is_preferred = outcome.ending == "nan" and is_good(change)
        return is_preferred, change.step, is_good(change), change.saved_at

    return [(change, is_good(change)) for change in sorted(saves, key=merit, reverse=True)]
