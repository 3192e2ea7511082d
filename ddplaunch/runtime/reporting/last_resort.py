"""The end of a run whose report could not be made as usual, through a fault of ours."""

import contextlib

from ...core.commands import WriteReport
from ...render.wording import word_verdict_safely
from ...runs import records
from ...runs.report import Report
from .output import Output


def conclude_barely(end: WriteReport, begun: Report | None, report_path: str | None, output: Output) -> Report:
    """`begun` is the report, if the fault came after it was put together."""
    exit_code = end.exit_code
    report = begun or Report(exit_code, word_verdict_safely(end.verdict), host=output.host, survivors=end.survivors)
    report.exit_code, report.ended = exit_code, end.ended
    report.warnings = list(output.warnings.values())
    paths = [report_path] if report_path else []
    if output.record:
        report.run_id = output.record.info.run_id
        paths.append(str(output.record.report_path))
    for path in paths:
        with contextlib.suppress(OSError):
            records.write_json(path, report)
    output.relay.say(f"ddplaunch: {report.verdict.kind}, with exit code {exit_code}: {report.verdict.summary}")
    return report
