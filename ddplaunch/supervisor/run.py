"""A whole run: gather, start, watch, stop, perhaps again; then the report."""

import contextlib
import gc
import os
import signal
import sys
import termios
import threading
import time
from collections.abc import Iterator

from ..cluster.base import Cluster, Decision
from ..gpu.watch import GpuWatch, nccl_warnings
from ..job.spec import STDERR, STDOUT, JobSpec
from ..output import records
from ..output.report import AttemptReport, RankReport, Report, render, render_verdict
from ..verdict.model import Verdict
from ..verdict.restart import Backoff
from .attempt import Attempt, outside_verdict
from .control import Control
from .node import Node
from .stopping import stop

_GPU_RELEASE_BEFORE_RESTART, _GPU_RELEASE_AT_END = 30.0, 2.0
_LAST_WORDS_AFTER_SIGNAL = 1.0


class Supervisor:
    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self._began = time.monotonic()
        self._node = node = Node(spec)
        self._report = Report(0, Verdict.of("ok", [], ""), host=node.host, command=["ddplaunch", *sys.argv[1:]])
        self._report.started = time.time()
        self._attempt: Attempt | None = None

    def run(self) -> int:
        node = self._node
        with _terminal_restored():
            try:
                verdict = self._run_attempts()
            finally:
                survivors = node.close()
                if sys.exc_info()[1]:
                    node.loop.until(node.relay.is_written, _LAST_WORDS_AFTER_SIGNAL)
                    node.discard_record()
        self._report.survivors = self._report.survivors or survivors
        self._conclude(verdict)
        return self._report.exit_code

    def _make_cluster(self) -> Cluster:
        if not self._spec.rendezvous.backend:
            return Cluster(self._spec)
        from ..cluster.peers import Peers

        return Peers(self._node)

    def _run_attempts(self) -> Verdict:
        node, spec = self._node, self._spec
        self._cluster = cluster = self._make_cluster()
        cluster.join(0, 0)
        self._control = Control(node)
        self._gpus = GpuWatch(node)
        node.open_record()
        threading.Thread(target=records.prune, daemon=True).start()
        node.interrupts.suspend_job = self._suspend
        for warning in spec.warnings:
            node.warn(warning, warning)
        if node.layout.is_temporary:
            node.say(f"logs are in {node.layout.root}")
        backoff = Backoff()
        while True:
            self._prepare()
            placement = cluster.placement
            if node.must_stop():
                cluster.withdraw(outside_verdict(node), whole_job=bool(node.interrupts.by))
            if placement is None or cluster.decision:
                decision, delay = cluster.decision or Decision(outside_verdict(node)), 0.0
            else:
                began = time.monotonic()
                decision = self._run_attempt(Attempt(node, cluster, placement))
                lasted, trained = time.monotonic() - began, any(rank.steps for rank in self._report.ranks)
                self._report.attempts.append(AttemptReport(placement.attempt, round(lasted, 3), decision.verdict))
                delay = backoff.after(lasted, trained=trained) if decision.next == "restart" else 0.0
            is_over = placement is None or decision.next == "end" or node.must_stop() or bool(self._report.survivors)
            cluster.leave()
            self._gpus.await_release(_GPU_RELEASE_AT_END if is_over else _GPU_RELEASE_BEFORE_RESTART)
            if is_over or placement is None:
                return outside_verdict(node) if decision.next != "end" and node.must_stop() else decision.verdict
            restarts = placement.restarts + (decision.next == "restart")
            self._announce_restart(decision, restarts, delay)
            if node.loop.until(node.must_stop, delay):
                return outside_verdict(node)
            gc.collect()  # an attempt is a web of callbacks, and a quiet supervisor seldom collects by itself
            cluster.join(placement.attempt + 1, restarts)

    def _prepare(self) -> None:
        """The template imports while the nodes gather."""
        node, cluster = self._node, self._cluster
        node.starter.begin([node.layout.route(stream, 0, 0, 0, node.host) for stream in (STDOUT, STDERR)])
        self._control.state = "starting" if cluster.placement else "gathering"
        node.starter.finish()
        node.loop.until(lambda: cluster.placement or cluster.decision or node.must_stop())
        self._report.start = start = node.starter.start
        if self._spec.start == "warm" and start.mode == "cold" and not node.must_stop():
            node.warn("cold", f"--start warm is not safe here, so the ranks start cold: {start.reason}")

    def _run_attempt(self, attempt: Attempt) -> Decision:
        node, control, crew, report = self._node, self._control, attempt.crew, self._report
        assert self._cluster.placement
        number = self._cluster.placement.attempt
        self._attempt, control.crew, control.state, control.attempt = attempt, crew, "running", number
        crew.take_in_probes, node.interrupts.pass_on = control.accept, crew.pass_on
        node.log_event("attempt_started", attempt=number)
        with self._gpus.watching(lambda: [seat.child.pid for seat in crew.seats]):
            decision = attempt.run()
        judged, control.state = crew.ranks, "stopping"
        spare = [*self._cluster.services, *filter(None, [node.starter.template])]
        swept = stop(node, crew, spare, succeeded=decision.verdict.kind == "ok")
        node.log_event("attempt_ended", attempt=number, verdict=decision.verdict.kind)
        report.ranks = [
            RankReport(r.view.rank, r.view.host, r.view.pid, r.view.exit_code, r.steps, r.stacks) for r in judged
        ]
        report.dropped_steps += max(rank.view.dropped for rank in crew.all_ranks)
        report.helpers, report.survivors = swept.helpers, swept.survivors
        if self._spec.nccl_logs:
            for line in nccl_warnings([node.layout.nccl_log(number, seat.local_rank) for seat in crew.seats]):
                node.warn(line, line)
        self._attempt, control.crew, node.interrupts.pass_on = None, None, lambda signum: None
        return decision

    def _announce_restart(self, decision: Decision, restarts: int, delay: float) -> None:
        node, self._control.state = self._node, "restarting"
        seconds = time.monotonic() - self._began
        blocks = render_verdict(decision.verdict, seconds, node.relay.own_width or 120, node.relay.own_colour)
        node.relay.say("\n".join(line for block in blocks for line in block))
        if decision.next == "restart":
            node.say(f"restart {restarts} of {self._spec.max_restarts}" + (f" in {delay:g}s" if delay else ""))
        else:
            node.say("the nodes are gathering again")

    def _suspend(self, suspended: bool) -> None:
        self._cluster.suspend(suspended)
        if self._attempt:
            self._attempt.suspend(suspended)

    def _conclude(self, verdict: Verdict) -> None:
        node, report = self._node, self._report
        for loss in node.relay.losses():
            node.warn(loss, loss)
        report.verdict, report.exit_code = verdict, verdict.exit_code or int(bool(report.survivors))
        report.seconds, report.warnings = round(time.monotonic() - self._began, 3), list(node.warnings.values())
        report.run_id = node.record.info.run_id if node.record else ""
        documents: list[tuple[str | None, object]] = [(self._spec.report_path, report)]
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
        node.loop.until(node.relay.is_written, _LAST_WORDS_AFTER_SIGNAL)


def _as_elastic_error(verdict: Verdict) -> dict[str, object]:
    details = {"py_callstack": verdict.traceback, "timestamp": str(int(time.time()))}
    message = verdict.traceback.rstrip().rpartition("\n")[2] or verdict.summary
    return {"message": {"message": message, "extraInfo": details, "errorCode": verdict.exit_code}}


@contextlib.contextmanager
def _terminal_restored() -> Iterator[None]:
    """A rank that is killed at a debugger's prompt leaves the terminal without echo."""

    def modes() -> object:
        with contextlib.suppress(OSError, termios.error):
            if os.tcgetpgrp(0) == os.getpgrp() and os.isatty(STDOUT):  # not in the background, or under a pager
                return termios.tcgetattr(0)
        return None

    before = modes()
    try:
        yield
    finally:
        if isinstance(before, list) and modes() not in (None, before):
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, before)
