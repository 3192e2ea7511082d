"""The smoke test: a run in short epochs, and a second with whole ones if the shortening may be what made it fail."""

from dataclasses import replace

from ..durations import format_duration
from ..masking import mask_text
from ..protocol.rehearsal import Cycle, Plan, Rehearsal
from ..protocol.verdicts import EXIT_CODES
from ..runs.report import Report, VerdictReport
from ..words import count
from .runs import Run, Runs, say


def _may_be_our_doing(report: Report, cycle: Cycle) -> bool:
    verdict = report.verdict
    if not cycle.has_cut or "beyond_cpu" in verdict.facts:
        return False
    if verdict.kind == "finding":  # a script may work its epoch out from its steps
        return "never_reshuffled" in verdict.facts and cycle.calls_set_epoch
    return verdict.kind in ("crash", "desync", "hang", "nan")


def _counts_steps(report: Report, cycle: Cycle) -> bool:
    """Whether the end of a short epoch seems to have ended training that would have gone on."""
    if cycle.was_ended_by_a_cut:
        return True
    if report.verdict.kind != "ok" or not cycle.has_cut:
        return False
    if not cycle.updates:
        return not cycle.caught  # it may have been reading ahead, or accumulating
    was_one_pass = "all_finished" in report.verdict.facts and cycle.epochs == 1
    return was_one_pass and (cycle.has_cut_a_stream or not (cycle.evaluations or cycle.saves))


def _never_trained(cycle: Cycle) -> VerdictReport:
    seen = f"{count(cycle.batches, 'batch')} from a DataLoader, {count(cycle.backwards, 'backward pass')}"
    details = [f"Seen: {seen}, and no step of an optimizer."]
    hints = ["If the script has found a finished run, or was told only to evaluate, give it an empty output folder."]
    if cycle.caught:
        details.append(f"It caught {mask_text(cycle.caught)}")
        hints = ["Mend that error, or let it go uncaught to see its traceback."]
    elif cycle.batches or cycle.backwards:
        hints = []
    verdict = VerdictReport("finding", [], "the script made no update", EXIT_CODES["finding"], details, hints)
    verdict.where, verdict.facts = cycle.caught_where, {"no_update": {"backwards": cycle.backwards}}
    return verdict


def _concluded(report: Report, run: Run, failed_when_cut: str = "", unconfirmed: str = "") -> Report:
    cycle = run.cycle
    ran = Rehearsal(cycle.epochs, cycle.evaluations, cycle.saves, cycle.has_cut)
    report = replace(report, rehearsal=replace(ran, failed_when_cut=failed_when_cut, unconfirmed=unconfirmed))
    if report.verdict.kind == "ok" and not (cycle.updates or any(rank.updates for rank in report.ranks)):
        verdict = _never_trained(cycle)
        return replace(report, verdict=verdict, exit_code=verdict.exit_code, coverage=[], checked=[])
    return report


def smoke_test(runs: Runs) -> Report:
    run = runs.run(Plan(cuts_above=None if runs.spec.max_steps else 0))
    report, cycle = runs.reports[-1], run.cycle
    counts_steps = _counts_steps(report, cycle)
    if not (counts_steps or _may_be_our_doing(report, cycle)):
        return _concluded(report, run)

    why = f"{run.summary}, after an epoch was cut short"
    say(f"{'the script ended with a short epoch' if counts_steps else why}; so it runs again with whole epochs")
    runs.undo()
    whole = runs.run(Plan(past_epochs=0 if counts_steps else max(cycle.epochs, 1)), is_bounded=True)
    if whole.ending == "out_of_time":
        return _concluded(report, run, unconfirmed=format_duration(runs.reports[-1].seconds))
    return _concluded(runs.reports[-1], whole, run.summary if whole.ending == "ok" and not counts_steps else "")
