"""All checks as the supervisor runs them, and the kinds of finding that they have."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean

from ..diagnose import findings as from_evidence
from ..protocol import facts
from ..protocol.checks import Check, CheckResult
from ..protocol.observations import RankView
from ..protocol.time_split import mean_of
from ..protocol.verdicts import Coverage, Finding, Policy, Training, Verdict
from . import modules

ALL_CHECKS: list[Check] = [*from_evidence.CHECKS, *(check for judge in modules("judge") for check in judge.CHECKS)]
MISTAKES = tuple(sorted(kind for check in ALL_CHECKS for kind in check.mistakes))
WASTES = tuple(kind for check in ALL_CHECKS for kind in check.wastes)
NOTES = tuple(kind for check in ALL_CHECKS for kind in check.notes)
COVERED = {check.mistakes[0]: check for check in ALL_CHECKS if check.topic}  # the kinds that can be ruled out
BY_EXPERIMENT = {"resume_differs": "resume", "scaling_differs": "scaling"}  # maps each kind to its --check


def _results(views: Sequence[RankView], policy: Policy) -> dict[str, CheckResult]:
    return {kind: check.examine(views, policy) for kind, check in COVERED.items() if check.examine}


def findings(views: Sequence[RankView], policy: Policy) -> list[Finding]:
    found = [finding for check in ALL_CHECKS if check.find for finding in check.find(views, policy)]
    return [*found, *(finding for result in _results(views, policy).values() for finding in result.findings)]


def _why_it_stops(kind: str, policy: Policy) -> facts.Strict:
    """Name a flag that the user has passed: --smoke and --check turn --strict on by themselves."""
    if kind in policy.requires:
        return facts.Strict(kind, "--require")
    if policy.has_checks:
        return facts.Strict(kind, "--check")
    return facts.Strict(kind, "--smoke" if policy.smoke else "--strict")


def stop_for(found: Sequence[Finding], policy: Policy) -> Verdict | None:
    """The verdict for the first finding that the flags do not let pass."""
    for finding in found:
        if finding.level == "warning" and finding.kind in (*policy.stops_at, *policy.requires):
            strict = _why_it_stops(finding.kind, policy)
            return Verdict.of("finding", finding.ranks, *finding.facts, strict, where=finding.where)
    return None


def summed_up(verdict: Verdict, views: Sequence[RankView], policy: Policy, warned: Collection[str] = ()) -> Verdict:
    """Add the checks' results to the verdict. `warned` are the kinds that were found earlier in this attempt."""
    coverage, results = [], _results(views, policy)
    # A rank's counts may be a moment older than what it has sent.
    has_trained = any(view.updates for view in views) or any(seen.state != "not_checked" for seen in results.values())
    for kind, result in results.items():
        if kind in warned or result.state == "found":
            result = CheckResult.found()
        elif not any(view.is_hooked for view in views):
            result = CheckResult("not_checked", "no hooks in the ranks", is_actionable=True)
        elif result.state == "not_checked" and not has_trained:
            result = CheckResult("not_checked", "no update was seen", is_actionable=result.detail != "one rank")
        elif result.state == "not_checked" and result.is_actionable and verdict.kind == "finding":
            result.detail = "the job was stopped first"
        is_shown = result.state != "not_checked" or result.is_actionable
        coverage.append(Coverage(kind, result.state, result.detail, is_shown))
    unheld = (covered for covered in coverage if covered.kind in policy.requires and covered.state != "held")
    if verdict.kind == "ok" and (first := next(unheld, None)):
        not_held = facts.NotHeld(first.kind, first.state != "not_checked", first.detail or "see the note")
        verdict = Verdict.of("finding", [], not_held)
    verdict = replace(verdict, coverage=coverage, training=_training(views, coverage))
    if verdict.kind not in ("ok", "finding", "interrupted"):
        return verdict
    standing = [finding for finding in findings(views, policy) if finding.kind in (*MISTAKES, *WASTES, *NOTES)]
    return replace(verdict, mistakes=standing, time=mean_of([view.time for view in views if view.time]))


def _training(views: Sequence[RankView], coverage: Sequence[Coverage]) -> Training | None:
    trained = [view for view in views if view.has_optimizer and view.updates]
    tallies = [view.tally for view in trained if view.tally]
    if not tallies or len({view.updates for view in trained}) > 1:
        return None
    # Ranks may share their batches, as under tensor parallelism.
    are_distinct = any(covered.kind == "same_batches" and covered.state in ("held", "partly") for covered in coverage)
    sizes = [tally.samples_per_update for tally in tallies]
    first = [tally.first_loss for tally in tallies if tally.first_loss is not None]
    last = [tally.last_loss for tally in tallies if tally.last_loss is not None]
    global_batch = sum(sizes) if all(sizes) and (are_distinct or len(views) == 1) else None
    return Training(
        trained[0].updates,
        global_batch,
        fmean(first) if first else None,
        fmean(last) if last else None,
        max(tally.nan_losses for tally in tallies),
    )
