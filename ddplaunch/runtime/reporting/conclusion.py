"""Collects the report as the run goes, and at the end puts it in its files and on the screen."""

import os
import sys
import time

from ...checks.catalog import WASTES
from ...core.commands import PastAttempt, WriteReport
from ...job.spec import JobSpec
from ...masking import mask_command
from ...protocol.time_split import TimeSplit, mean_of
from ...render.last_screen import render
from ...render.wording import word_verdict_safely
from ...runs import records
from ...runs.report import AttemptReport, RankReport, RankTimeReport, Report, Start, TimeReport, VerdictReport
from ..ranks.local_ranks import LocalRanks
from . import github
from .output import Output


class Conclusion:
    """The report in the making. The loop's thread calls `note_attempt` after each attempt, and `write` at the end."""

    def __init__(self, spec: JobSpec, output: Output) -> None:
        self._spec, self._output = spec, output
        self._started, self._began = time.time(), time.monotonic()
        self._ranks: list[RankReport] = []
        self._dropped_steps = 0
        self._shown: set[int] = set()  # the ranks whose own traceback has gone to the console
        self._times: dict[int, TimeSplit] = {}
        self.report: Report | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def note_attempt(self, ranks: LocalRanks) -> None:
        self._ranks = [
            RankReport(
                rank.view.rank,
                rank.view.host,
                rank.view.pid,
                rank.view.exit_code,
                rank.steps,
                rank.stacks,
                rank.view.updates,
            )
            for rank in ranks.judged
        ]
        shown = (started.rank.view for started in ranks.started if started.is_shown)
        self._shown = {view.rank for view in shown if view.raised and "Traceback" in view.tail}
        self._times = {rank.view.rank: rank.view.time for rank in ranks.judged if rank.view.time}
        self._dropped_steps += max(rank.dropped for rank in ranks.all_ranks)

    def so_far(self, verdict: VerdictReport, attempts: list[PastAttempt]) -> Report:
        output = self._output
        attempts = output.withheld.restore(attempts)
        return Report(
            verdict.exit_code,
            verdict,
            run_id=output.record.info.run_id if output.record else "",
            host=output.host,
            command=["ddplaunch", *mask_command(sys.argv[1:])],
            started=self._started,
            seconds=round(self.seconds, 3),
            attempts=[AttemptReport(past.number, past.seconds, word_verdict_safely(past.verdict)) for past in attempts],
            ranks=self._ranks,
            dropped_steps=self._dropped_steps,
            warnings=list(output.warnings.values()),
            findings=list(output.findings.values()),
            time=self._time(mean_of(list(self._times.values()))),
            name=self._spec.name,
        )

    def note_restart(self, verdict: VerdictReport, attempts: list[PastAttempt]) -> None:
        """Store the report so far, for `ddplaunch report` of the running job."""
        if record := self._output.record:
            self._store(str(record.attempts_path), self.so_far(verdict, attempts))

    def write(self, end: WriteReport, start: Start) -> None:
        output, relay, record = self._output, self._output.relay, self._output.record
        end = output.withheld.restore(end)
        for loss in relay.losses():
            output.warn(loss, loss)
        for finding in output.findings.values():
            if finding.kind in WASTES and end.verdict.time:  # unless it still holds
                finding.level = "note"
        for mistake in end.verdict.mistakes:
            output.show_finding(mistake, is_last_screen_next=True)
        self.report = report = self.so_far(word_verdict_safely(end.verdict), end.attempts)
        report.exit_code, report.start = end.exit_code, start
        report.helpers, report.survivors, report.ended = end.helpers, end.survivors, end.ended
        report.coverage, report.training = end.verdict.coverage, end.verdict.training
        report.checked = [check.kind for check in report.coverage if check.state == "held"]
        report.time = self._time(end.verdict.time) or report.time
        self._store(self._spec.report_path, report)
        if record and not self._spec.rehearsal:
            self._store(str(record.report_path), report)
        if end.verdict.kind not in ("ok", "interrupted"):
            self._store(os.environ.get("TORCHELASTIC_ERROR_FILE"), _as_elastic_error(report.verdict))
        if self._spec.rehearsal:  # the rehearsal's conductor prints the last screen
            relay.say("")  # this also ends a progress bar's line
            return
        if self._spec.defers_failure and report.exit_code:
            now = f", or now with `ddplaunch report {report.run_id}`" if report.run_id else ""
            output.say(f"{report.verdict.kind}: {report.verdict.summary} (more when the command has ended{now})")
            return
        was_shown = relay.own_width > 0 and not self._shown.isdisjoint(report.verdict.ranks[:1])
        screen = render(report, relay.own_width, relay.own_colour, was_shown=was_shown)
        relay.say(("\n" if report.exit_code else "") + github.around(screen, report, self._spec.program.target))

    def _time(self, split: TimeSplit | None) -> TimeReport | None:
        if split is None or not split.total:
            return None
        ranks = [RankTimeReport(rank, round(own.total, 3), own.shares) for rank, own in self._times.items()]
        updates, samples = (round(count / split.total, 3) for count in (split.updates, split.samples))
        return TimeReport(round(split.total, 3), updates, samples or None, split.shares, ranks)

    def _store(self, path: str | None, document: object) -> None:
        try:
            if path:
                records.write_json(path, document)
        except OSError as error:
            self._output.warn(str(path), f"could not write {path}: {error.strerror}")


def _as_elastic_error(verdict: VerdictReport) -> dict[str, object]:
    details = {"py_callstack": verdict.traceback, "timestamp": str(int(time.time()))}
    message = verdict.traceback.rstrip().rpartition("\n")[2] or verdict.summary
    return {"message": {"message": message, "extraInfo": details, "errorCode": verdict.exit_code}}
