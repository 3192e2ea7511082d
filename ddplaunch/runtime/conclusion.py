"""Completes the report, and puts it in its files and on the screen."""

import os
import time

from ..protocol.verdicts import Verdict
from ..render.last_screen import render
from ..runs import records
from ..runs.report import Report
from .node import Node

LAST_WORDS_AFTER_SIGNAL = 1.0


def conclude(node: Node, report: Report, verdict: Verdict, seconds: float) -> None:
    for loss in node.relay.losses():
        node.warn(loss, loss)
    report.verdict, report.exit_code = verdict, verdict.exit_code or int(bool(report.survivors))
    report.seconds, report.warnings = round(seconds, 3), list(node.warnings.values())
    report.run_id = node.record.info.run_id if node.record else ""
    documents: list[tuple[str | None, object]] = [(node.spec.report_path, report)]
    documents.append((str(node.record.folder / "report.json") if node.record else None, report))
    if verdict.kind not in ("ok", "interrupted"):
        documents.append((os.environ.get("TORCHELASTIC_ERROR_FILE"), _as_elastic_error(verdict)))
    for path, document in documents:
        try:
            if path:
                records.write_json(path, document)
        except OSError as error:
            node.warn(str(path), f"could not write {path}: {error.strerror}")
    node.relay.say("\n" * bool(report.exit_code) + render(report, node.relay.own_width, node.relay.own_colour))
    # Like any program in a pipeline we wait for a slow reader, unless we have been told to go.
    node.loop.until(lambda: node.relay.is_written() or node.interrupts.signum)
    node.loop.until(node.relay.is_written, LAST_WORDS_AFTER_SIGNAL)


def _as_elastic_error(verdict: Verdict) -> dict[str, object]:
    details = {"py_callstack": verdict.traceback, "timestamp": str(int(time.time()))}
    message = verdict.traceback.rstrip().rpartition("\n")[2] or verdict.summary
    return {"message": {"message": message, "extraInfo": details, "errorCode": verdict.exit_code}}
