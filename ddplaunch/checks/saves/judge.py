"""Whether several ranks have saved one file at the same moment."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from ...protocol.checks import Check, CheckResult
from ...protocol.observations import RankView
from ...protocol.places import place_of
from ...protocol.verdicts import Finding, Policy
from .records import Moment, SavedFiles, SharedFile


def _tells_ranks_apart(records: Sequence[SavedFiles], path: str) -> bool:
    """Whether one call also saved files that differ by rank, and so is meant for all, as accelerate's `save_state`."""

    def saved_with_it(record: SavedFiles) -> frozenset[str]:
        earlier = itertools.takewhile(path.__ne__, record.moments)
        call = record.frames.get(path), record.moments[path][-1].update
        return frozenset(file for file in earlier if (record.frames.get(file), record.moments[file][-1].update) == call)

    return path in records[0].frames and len(set(map(saved_with_it, records))) > 1


def check_saves(views: Sequence[RankView], policy: Policy) -> CheckResult:
    records = {view.rank: seen for view in views for seen in view.observed(SavedFiles)}
    writers: dict[str, list[RankView]] = defaultdict(list)
    for view in views:
        if view.rank in records:
            for path in records[view.rank].moments:
                writers[path].append(view)
    shared = {path: savers for path, savers in writers.items() if len(savers) > 1}
    partly = "no file saved by two ranks of a host at once"
    for path, savers in shared.items():
        together: dict[tuple[str, Moment], list[int]] = defaultdict(list)  # between hosts, a path may be on two disks
        for view in savers:
            for moment in set(records[view.rank].moments[path]):
                together[view.host, moment].append(view.rank)
        for (_, moment), ranks in together.items():
            if len(ranks) > 1 and _tells_ranks_apart([records[rank] for rank in ranks], path):
                partly = "one writer for each file, but for what a call that is made for all ranks saves"
            elif len(ranks) > 1 and not moment.holds_a_lock:
                fact = SharedFile(path, place_of(records[ranks[0]].frames.get(path)))
                return CheckResult.found(Finding("shared_file", ranks, [fact], where=fact.at))
    if len(views) == 1 or not records:
        return CheckResult("not_checked", "no save was seen to name its file" if len(views) > 1 else "one rank")
    if shared:
        return CheckResult("partly", partly)
    if len(records) > 1 and any(record.has_overflowed for record in records.values()):
        return CheckResult("partly", "one writer for each of the latest files")
    return CheckResult("held", "one writer for each file")


CHECKS = [Check(examine=check_saves, mistakes=("shared_file",), topic="files", held_text="one writer for each file")]
