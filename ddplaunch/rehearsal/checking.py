"""`--check`: runs each check's experiment, and makes one report of them all."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module

from ..checks.catalog import BY_EXPERIMENT
from ..protocol.rehearsal import Rehearsal, Row
from ..protocol.verdicts import EXIT_CODES, Coverage
from ..render.rehearsal import cycle_in_words
from ..render.wording import word_finding
from ..runs.report import FindingReport, Report, VerdictReport
from ..words import count, name_ranks
from .result import Result
from .runs import RunFailed, Runs, say
from .smoke import smoke_test

_KINDS = {name: kind for kind, name in BY_EXPERIMENT.items()}
_HEADLINES = {
    "resume": "the job does not resume where it stopped",
    "scaling": "several ranks do not train as one would",
}
_HELD = {"resume": "it resumes from its save", "scaling": "2 ranks give the gradient of 1"}
_NAMES = {"resume": "resuming", "scaling": "scaling"}


def _summary(rows: list[Row]) -> str:
    """Return the headline of a check that has passed."""
    if untold := [_NAMES[row.name] for row in rows if row.state == "cannot tell"]:
        return f"{' and '.join(untold)} could not be checked"
    if any(row.state == "differs" for row in rows):
        return "what differs is allowed"
    return ", and ".join(_HELD[row.name] for row in rows if row.name in _HELD) or "it trains"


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
                if name == "smoke":
                    self._smoke_test()
                else:
                    self._experiment(name)
            except RunFailed as failure:
                goes_on = name == "resume" and runs.reports[-1].verdict.kind != "interrupted"  # scaling needs no save
                self._note_failure(name, failure, self._spec.checks[at + 1 :], goes_on=goes_on)
                if not goes_on:
                    break
            runs.undo()
        verdict = self._verdict or VerdictReport("ok", [], _summary(self._rehearsal.rows), 0)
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

    def _note_failure(self, name: str, failure: RunFailed, later: Sequence[str], *, goes_on: bool) -> None:
        """Add the row of a check whose run has failed, and unless the `later` checks go on, their rows too."""
        report, rows = self._runs.reports[-1], self._rehearsal.rows
        if not self._failed or report.verdict.kind == "interrupted":
            self._failed, self._verdict = report, report.verdict
        text = f"{failure}{', ' if str(failure) else ''}{report.verdict.summary}"
        rows.append(Row("trains" if name == "smoke" else name, failure.state, text))
        if goes_on and later and report.run_id:
            output = f"ddplaunch logs {report.run_id} --attempt {len(self._runs.reports) - 1}"
            rows[-1].details.append(f"That run's output: {output}")
        left_out = () if goes_on else later
        rows += [Row(check, "not run", "") for check in left_out]
        unchecked = (_KINDS[check] for check in (name, *left_out) if check in _KINDS)
        self._coverage += [Coverage(kind, "not_checked", failure.why) for kind in unchecked]

    def _smoke_test(self) -> None:
        say("a smoke test")
        report = smoke_test(self._runs)
        self._rehearsal = report.rehearsal or Rehearsal()
        self._findings, self._coverage = report.findings, report.coverage
        if report.verdict.kind == "finding":
            self._verdict = report.verdict
            self._rehearsal.rows.append(Row("trains", "found", report.verdict.summary))
        elif report.exit_code:
            raise RunFailed
        else:
            updates = count(max((rank.updates for rank in report.ranks), default=0), "update")
            text = f"{updates} on {count(len(report.ranks), 'rank')}, with {cycle_in_words(self._rehearsal)}"
            self._rehearsal.rows.append(Row("trains", "ok", text))

    def _experiment(self, name: str) -> None:
        result: Result = import_module(f".{name}.experiment", __package__).examine(self._runs)
        check, kind, rows = result.check, _KINDS[name], self._rehearsal.rows
        worded = [word_finding(finding)[0] for finding in check.findings]
        wrong = [finding for finding in worded if finding.level == "warning"]
        self._findings = [*self._findings, *worded]
        summaries = (
            finding.summary + ("" if 0 in finding.ranks else f", on {name_ranks(finding.ranks)}") for finding in wrong
        )
        text = "; ".join(summaries) or check.detail
        self._coverage = [*self._coverage, Coverage(kind, check.state, text)]
        rows.append(Row(name, "differs" if wrong else "ok", text, result.frame, result.details))
        if not wrong and check.state != "held":
            rows[-1].state = "cannot tell"
        fatal = [finding for finding in wrong if finding.kind not in self._spec.allows or kind in self._spec.requires]
        if fatal and not self._verdict:
            first = fatal[0]
            self._verdict = VerdictReport("finding", first.ranks, _HEADLINES[name], EXIT_CODES["finding"])
            self._verdict.where, self._verdict.facts = first.where, first.facts
        elif check.state != "held" and kind in self._spec.requires and not self._verdict:
            self._verdict = VerdictReport("finding", [], f"{kind} could not be ruled out", EXIT_CODES["finding"])
