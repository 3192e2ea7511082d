"""`--check resume`: runs the script until it has saved, stops it, starts it again, and compares."""

import os
import re
from dataclasses import replace

from ...checkpoints.formats import is_checkpoint
from ...protocol import rehearsal
from ...protocol.checks import CheckResult
from ...protocol.rehearsal import Plan
from ...words import count, listing
from ..result import Result, cannot_tell
from ..runs import RunFailed, Runs, say
from . import words  # noqa: F401  (registers them)
from .compare import compare
from .records import DataLost, RateLost
from .states import Trace, TracedSave

_SHORT_EPOCH = 32  # an epoch of up to this many batches is left whole, so the script's count of steps stays true


def _paths_in(arguments: tuple[str, ...]) -> list[str]:
    """Return the checkpoints that --restart-args names. The script's first save may be of another file."""
    values = (word.rpartition("=")[2] for word in arguments)
    paths = [word for word in values if re.search(r"/|\.[a-z]", word) and not word.startswith("-")]
    return [os.path.realpath(path) for path in paths if not os.path.exists(path) or is_checkpoint(path)]


def _never_saved(traces: dict[int, Trace], awaited: list[str]) -> Result:
    if not traces:
        return cannot_tell("no torch.optim optimizer was seen to train a module; the check needs one")
    updates = count(max(len(rank_trace.rates) for rank_trace in traces.values()), "update")
    saved = [os.path.relpath(path) for trace in traces.values() for save in trace.saves for path in save.paths]
    why = f"the script saved no checkpoint in {updates}; make it save sooner, by its own flag for that"
    if saved and awaited:
        named, made = listing([os.path.relpath(path) for path in awaited]), listing(list(dict.fromkeys(saved)))
        why = f"in {updates} the script saved {made}, and not {named}; name one in --restart-args"
    return cannot_tell(why)


def _try(runs: Runs, cuts_above: int | None, tried: list[str]) -> tuple[Result | None, bool]:
    """Run, save and resume once. Return (result, whether an epoch was cut short).

    The result is None if a run took too long, or failed in a way that a cut epoch may explain.
    """
    awaited, shared, is_whole = _paths_in(runs.spec.restart_arguments), runs.new_folder(), cuts_above is None
    plan = Plan(cuts_above=cuts_above, check="resume", role="save", shared_folder=shared, awaited_paths=awaited)
    plan.tried_paths = tried
    what, how = " another file" if tried else "", ", now with whole epochs" if is_whole else ""
    say(f"resume: running until it has saved{what}{how}")
    first = runs.run(plan, is_bounded=is_whole)
    if first.ending == "failed" and not first.cycle.has_cut:
        raise RunFailed
    if first.ending != "ok":
        return None, first.cycle.has_cut
    before, save = rehearsal.read_all(first.folder, "trace", Trace), rehearsal.read(shared, "save", TracedSave)
    if save is None:
        return _never_saved(before, awaited), first.cycle.has_cut
    if first.cycle.has_saved_over:
        why = "under --no-sandbox a later save has replaced the one to resume from; make it save less often"
        return cannot_tell(why), first.cycle.has_cut
    say("resume: starting it again")
    second = runs.run(replace(plan, role="resume"), resumes=True, is_bounded=is_whole)
    has_cut = first.cycle.has_cut or second.cycle.has_cut
    if second.ending == "failed" and not (second.cycle.has_cut or (has_cut and second.cycle.epochs)):
        raise RunFailed("started again")
    if second.ending != "ok":
        return None, has_cut
    after = rehearsal.read_all(second.folder, "trace", Trace)
    check = compare(save, before, after, has_arguments=bool(runs.spec.restart_arguments))
    began_again = any(finding.kind == "not_resumed" for finding in check.findings)
    uploads = [what for what in first.held_back if "://" in what or what.startswith("uploads")]
    if uploads and began_again:
        why = f"it did not resume, which may be because we held back {listing(uploads, 2)}; have it save to a folder"
        return cannot_tell(why), has_cut
    if not (awaited or tried) and began_again:
        runs.undo()  # the first save may have been of another file than the script resumes from
        later, was_cut = _try(runs, cuts_above, save.paths)
        if later and later.check.state != "not_checked":
            return later, was_cut
    return Result(check, after[0].loads[-1] if 0 in after and after[0].loads else None), has_cut


def examine(runs: Runs) -> Result:
    result, has_cut = _try(runs, _SHORT_EPOCH, [])
    findings = result.check.findings if result else []
    # A script that works its epoch out from its steps, or the reverse, is misled by short epochs.
    doubtful = [finding for finding in findings if isinstance(finding.facts[0], DataLost | RateLost)]
    if result and not (has_cut and doubtful):
        return result
    runs.undo()
    whole, _ = _try(runs, None, [])
    if whole and (whole.check.state != "not_checked" or not result):
        return whole
    if result is None:
        return cannot_tell("it fails in short epochs, and whole ones take too long; use less data")
    certain = [finding for finding in findings if finding not in doubtful]
    if any(finding.level == "warning" for finding in certain):
        return Result(CheckResult("found", "", certain), result.frame)
    why = "its state is as at the save, but its schedule and data need whole epochs, which take too long; use less data"
    return Result(CheckResult("partly", why, certain))
