"""Everything that this launcher writes: its ranks' output, its own words, and the run record."""

import contextlib
import json
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence

from ... import debug_log
from ...console.layout import Layout, Route
from ...job.spec import STDERR, STDOUT, JobSpec
from ...masking import mask_command, mask_text
from ...protocol.verdicts import Finding, Verdict
from ...render.last_screen import render_remark, render_verdict, render_warning
from ...render.wording import word_finding, word_places, word_verdict_safely
from ...runs.records import RunRecord
from ...runs.report import FindingReport, PlaceReport
from ..loop import Loop
from ..nodes.withheld import Withheld
from .relay import Relay

_MOST_WARNINGS = 200


class Output:
    """Prints our messages and keeps them for the report. Other threads than the loop's may use only `shielded`."""

    def __init__(self, spec: JobSpec, loop: Loop) -> None:
        self._loop, self._loop_thread = loop, threading.get_ident()
        self._logs_events, self._name = spec.logs.events, spec.name
        self._meeting = spec.rendezvous.meeting
        self.host = socket.gethostname()
        self.relay = Relay(loop, spec.logs, self.warn)
        self.layout = Layout(spec)
        self.withheld = Withheld()
        self.record: RunRecord | None = None
        self.warnings: dict[str, str] = {}
        self.findings: dict[str, FindingReport] = {}

    def open_record(self, scratch: str, socket_path: str) -> None:
        try:
            self.record = RunRecord.create(
                ["ddplaunch", *mask_command(sys.argv[1:])], socket_path, self._name, self._meeting
            )
        except OSError as error:
            self.warn("record", f"this run leaves no record, and `ddplaunch ps` will not list it: {error}")
        self.layout.create(str(self.record.folder) if self.record else scratch)
        if self.record:
            self.say(f"run {self.record.info.run_id}" + (f" ({self._name})" if self._name else ""))
        if self.layout.is_temporary:
            self.say(f"logs are in {self.layout.root}")

    def routes(self, attempt: int, local_rank: int, rank: int) -> list[Route]:
        return [self.layout.route(stream, attempt, local_rank, rank, self.host) for stream in (STDOUT, STDERR)]

    def say(self, text: str, *, at_once: bool = False) -> None:
        self.relay.say(render_remark(text, self.relay.own_width), at_once=at_once)

    def warn(self, key: str, text: str, places: Sequence[PlaceReport] = ()) -> None:
        """Show and record a warning, once for each key."""
        if key not in self.warnings:
            self.warnings[key] = text = mask_text(text)
            if len(self.warnings) > _MOST_WARNINGS:
                oldest = next(iter(self.warnings))
                del self.warnings[oldest]
                self.findings.pop(oldest, None)
            self.relay.say(render_warning(text, list(places), self.relay.own_width, self.relay.own_colour))

    def warn_off_the_record(self, text: str) -> None:
        self.relay.say(render_warning(text, [], self.relay.own_width, self.relay.own_colour))

    def show_finding(self, finding: Finding, *, is_last_screen_next: bool = False) -> bool:
        """Record a finding, and show it if it is a new warning. Return False if it has been said before."""
        key = f"{finding.kind} {finding.subject}"
        is_new = key not in self.warnings
        if is_new or is_last_screen_next:  # by the last screen, more ranks may have the finding
            with self.shielded("wording a finding"):
                finding = self.withheld.restore(finding)
                self.findings[key], text = word_finding(finding)
                if finding.level == "note":
                    self.warnings.pop(key, None)
                elif is_last_screen_next:
                    self.warnings[key] = text
                else:
                    self.warn(key, text, word_places(finding.places))
        return is_new

    def show_verdict(self, verdict: Verdict, seconds: float) -> None:
        verdict = self.withheld.restore(verdict)
        blocks = render_verdict(word_verdict_safely(verdict), seconds, self.relay.own_width, self.relay.own_colour)
        self.relay.say("\n".join(line for block in blocks for line in block))

    @contextlib.contextmanager
    def shielded(self, what: str) -> Iterator[None]:
        """Turn an exception into a warning: a fault in our watching or judging must not end the user's job."""
        try:
            yield
        except Exception as error:
            debug_log.swallowed(what)
            key, text = f"fault in {what}", f"ddplaunch has a fault in {what}, and the job goes on: {error!r}"
            if threading.get_ident() == self._loop_thread:
                self.warn(key, text)
            else:
                self._loop.call_soon(lambda: self.warn(key, text))

    def log_event(self, name: str, **fields: object) -> None:
        if self._logs_events:
            self.relay.say(json.dumps({"name": f"ddplaunch.{name}", "timestamp": time.time(), **fields}))
