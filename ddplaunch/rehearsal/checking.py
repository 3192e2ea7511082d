"""`--check`: runs each check's experiment, and makes one report of them all."""

from dataclasses import replace
from importlib import import_module

from ..checks.catalog import BY_EXPERIMENT
from ..protocol.rehearsal import Rehearsal, Result, Row
from ..protocol.verdicts import EXIT_CODES, Coverage
from ..render.rehearsal import cycle_in_words
from ..render.wording import word_finding
from ..runs.report import FindingReport, Report, VerdictReport
from ..words import count, name_ranks
from .runs import RunFailed, Runs
from .smoke import smoke_test

_KINDS = {name: kind for kind, name in BY_EXPERIMENT.items()}
_HEADLINES = {
    "resume": "the job does not resume where it stopped",
    "scaling": "several ranks do not train as one would",
}
_HELD = {"resume": "it resumes from its save", "scaling": "2 ranks give the gradient of 1"}
_NAMES = {"resume": "resuming", "scaling": "scaling"}


class Checking:
    """Gathers the rows, findings and verdict of one `--check`. Call `report` once: it makes the runs."""

    def __init__(self, runs: Runs) -> None:
        self._runs, self._spec = runs, runs.spec
        self._rehearsal = Rehearsal()
        self._findings: list[FindingReport] = []
        self._coverage: list[Coverage] = []
        self._verdict: VerdictReport | None = None  # the verdict on the first thing that is wrong
        self._failed: Report | None = None  # the report of the failed run that the verdict is about

    def report(self) -> Report:
        runs = self._runs
        for at, name in enumerate(self._spec.checks):
            try:
                self._smoke_test() if name == "smoke" else self._experiment(name)
            except RunFailed as failure:
                verdict = runs.reports[-1].verdict
                if not self._failed or verdict.kind == "interrupted":
                    self._failed, self._verdict = runs.reports[-1], verdict
                text = f"{failure}{', ' if str(failure) else ''}{verdict.summary}"
                self._rehearsal.rows.append(Row("trains" if name == "smoke" else name, failure.state, text))
                goes_on = name == "resume" and verdict.kind != "interrupted"  # scaling needs no checkpoint
                if goes_on and self._spec.checks[at + 1 :] and (run_id := runs.reports[-1].run_id):
                    output = f"ddplaunch logs {run_id} --attempt {len(runs.reports) - 1}"
                    self._rehearsal.rows[-1].details.append(f"That run's output: {output}")
                left_out = () if goes_on else self._spec.checks[at + 1 :]
                self._rehearsal.rows += [Row(later, "not run", "") for later in left_out]
                unchecked = (_KINDS[check] for check in (name, *left_out) if check in _KINDS)
                self._coverage += [Coverage(kind, "not_checked", failure.why) for kind in unchecked]
                if not goes_on:
                    break
            runs.undo()
        untold = [_NAMES[row.name] for row in self._rehearsal.rows if row.state == "cannot tell"]
        held = ", and ".join(_HELD[row.name] for row in self._rehearsal.rows if row.name in _HELD)
        summary = f"{' and '.join(untold)} could not be checked" if untold else held or "it trains"
        if not untold and any(row.state == "differs" for row in self._rehearsal.rows):
            summary = "what differs is allowed"
        verdict = self._verdict or VerdictReport("ok", [], summary, 0)
        return replace(
            self._failed or runs.reports[-1],
            exit_code=verdict.exit_code,
            verdict=verdict,
            warnings=list(self._spec.warnings),
            findings=self._findings,
            coverage=self._coverage,
            checked=[entry.kind for entry in self._coverage if entry.state == "held"],
            time=None,
            training=None,
            rehearsal=self._rehearsal,
        )

    def _smoke_test(self) -> None:
        self._runs.say("a smoke test")
        report = smoke_test(self._runs)
        self._rehearsal = report.rehearsal or Rehearsal()
        self._findings, self._coverage = report.findings, report.coverage
        if report.verdict.kind == "finding":
            self._verdict = report.verdict
            self._rehearsal.rows.append(Row("trains", "found", report.verdict.summary))
        elif report.exit_code:
            self._runs.fail()
        else:
            updates = count(max((rank.updates for rank in report.ranks), default=0), "update")
            text = f"{updates} on {count(len(report.ranks), 'rank')}, with {cycle_in_words(self._rehearsal)}"
            self._rehearsal.rows.append(Row("trains", "ok", text))

    def _experiment(self, name: str) -> None:
        result: Result = import_module(f".{name}.experiment", __package__).examine(self._runs)
        outcome, kind, rows = result.outcome, _KINDS[name], self._rehearsal.rows
        worded = [word_finding(finding)[0] for finding in outcome.findings]
        wrong = [finding for finding in worded if finding.level == "warning"]
        self._findings = [*self._findings, *worded]
        text = (
            "; ".join(
                finding.summary + ("" if 0 in finding.ranks else f", on {name_ranks(finding.ranks)}")
                for finding in wrong
            )
            or outcome.detail
        )
        self._coverage = [*self._coverage, Coverage(kind, outcome.state, text)]
        rows.append(Row(name, "differs" if wrong else "ok", text, result.frame, result.details))
        if not wrong and outcome.state != "held":
            rows[-1].state = "cannot tell"
        fatal = [finding for finding in wrong if finding.kind not in self._spec.allows or kind in self._spec.requires]
        if fatal and not self._verdict:
            first = fatal[0]
            self._verdict = VerdictReport("finding", first.ranks, _HEADLINES[name], EXIT_CODES["finding"])
            self._verdict.where, self._verdict.facts = first.where, first.facts
        elif outcome.state != "held" and kind in self._spec.requires and not self._verdict:
            self._verdict = VerdictReport("finding", [], f"{kind} could not be ruled out", EXIT_CODES["finding"])
