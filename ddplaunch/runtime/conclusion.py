"""Collects the report as the run goes, and at the end puts it in its files and on the screen."""

import os
import sys
import time

from ..core.commands import WriteReport
from ..job.spec import JobSpec
from ..render.last_screen import render
from ..render.wording import word_verdict
from ..runs import records
from ..runs.report import AttemptReport, RankReport, Report, Start, VerdictReport
from .local_ranks import LocalRanks
from .output import Output


class Conclusion:
    def __init__(self, spec: JobSpec, output: Output) -> None:
        self._spec, self._output = spec, output
        self._started, self._began = time.time(), time.monotonic()
        self._ranks: list[RankReport] = []
        self._dropped_steps = 0
        self.exit_code = 1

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
        self._dropped_steps += max(rank.dropped for rank in ranks.all_ranks)

    def write(self, end: WriteReport, start: Start) -> None:
        output, relay, record = self._output, self._output.relay, self._output.record
        for loss in relay.losses():
            output.warn(loss, loss)
        for mistake in end.verdict.mistakes:
            output.show_finding(mistake, is_last_screen_next=True)
        self.exit_code = end.verdict.exit_code or int(bool(end.survivors))
        report = Report(
            self.exit_code,
            word_verdict(end.verdict),
            run_id=record.info.run_id if record else "",
            host=output.host,
            command=["ddplaunch", *sys.argv[1:]],
            started=self._started,
            seconds=round(self.seconds, 3),
            start=start,
            attempts=[AttemptReport(past.number, past.seconds, word_verdict(past.verdict)) for past in end.attempts],
            ranks=self._ranks,
            dropped_steps=self._dropped_steps,
            helpers=end.helpers,
            survivors=end.survivors,
            warnings=list(output.warnings.values()),
            findings=list(output.findings.values()),
            checked=end.verdict.checked,
        )
        self._store(self._spec.report_path, report)
        self._store(str(record.folder / "report.json") if record else None, report)
        if end.verdict.kind not in ("ok", "interrupted"):
            self._store(os.environ.get("TORCHELASTIC_ERROR_FILE"), _as_elastic_error(report.verdict))
        relay.say("\n" * bool(report.exit_code) + render(report, relay.own_width, relay.own_colour))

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
