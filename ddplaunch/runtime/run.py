"""A whole run: gather, start, watch, stop, perhaps again; then the report."""

import gc
import sys
import threading
import time

from ..core.restart import Backoff
from ..gpu.nccl_logs import nccl_warnings
from ..job.spec import STDERR, STDOUT, JobSpec
from ..protocol.verdicts import Verdict
from ..render.last_screen import render_verdict
from ..runs import records
from ..runs.report import AttemptReport, RankReport, Report
from .attempt import Attempt, outside_verdict
from .cluster import Cluster, Decision
from .conclusion import LAST_WORDS_AFTER_SIGNAL, conclude
from .control import Control
from .gpu_watch import GpuWatch
from .node import Node
from .questions import Questions
from .stopping import stop
from .terminal import terminal_restored

_GPU_RELEASE_BEFORE_RESTART, _GPU_RELEASE_AT_END = 30.0, 2.0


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
        with terminal_restored():
            try:
                verdict = self._run_attempts()
            finally:
                survivors = node.close()
                if sys.exc_info()[1]:
                    node.loop.until(node.relay.is_written, LAST_WORDS_AFTER_SIGNAL)
                    node.discard_record()
        self._report.survivors = self._report.survivors or survivors
        if self._report.attempts and (last := self._report.attempts[-1].verdict) is not verdict and last.exit_code:
            verdict.details.append(f"Before that, the last attempt had ended in {last.kind}: {last.summary}")
        conclude(node, self._report, verdict, time.monotonic() - self._began)
        return self._report.exit_code

    def _make_cluster(self) -> Cluster:
        if not self._spec.rendezvous.backend:
            return Cluster(self._spec)
        from .peers import Peers

        return Peers(self._node)

    def _run_attempts(self) -> Verdict:
        node, spec = self._node, self._spec
        self._cluster = cluster = self._make_cluster()
        cluster.join(0, 0)
        self._questions = Questions(node)
        self._control = Control(node, self._questions.answer)
        self._gpus = GpuWatch(node)
        node.open_record()
        threading.Thread(target=records.prune, daemon=True).start()
        node.interrupts.suspend_job, node.interrupts.pass_on = self._suspend, self._pass_on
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
                decision = self._run_attempt(Attempt(node, cluster, placement, self._gpus))
                lasted, trained = time.monotonic() - began, any(rank.steps for rank in self._report.ranks)
                self._report.attempts.append(AttemptReport(placement.attempt, round(lasted, 3), decision.verdict))
                delay = backoff.after(lasted, trained=trained) if decision.next == "restart" else 0.0
            cluster.leave()
            decision = cluster.decision or decision  # a node may have been lost meanwhile
            is_over = placement is None or decision.next == "end" or node.must_stop() or bool(self._report.survivors)
            if placement and not is_over:
                # At once, so that the other nodes can tell our waiting from our absence.
                restarts = placement.restarts + (decision.next == "restart")
                cluster.join(placement.attempt + 1, restarts)
            self._gpus.await_release(_GPU_RELEASE_AT_END if is_over else _GPU_RELEASE_BEFORE_RESTART)
            if is_over or placement is None:
                is_cut_short = decision.next != "end" and node.must_stop() and not node.keeper.was_given_up
                return outside_verdict(node) if is_cut_short else decision.verdict
            self._announce_restart(decision, restarts, delay)
            node.loop.until(lambda: node.must_stop() or cluster.decision, delay)
            gc.collect()  # an attempt is a web of callbacks, and a quiet supervisor seldom collects by itself

    def _prepare(self) -> None:
        """The template imports while the nodes gather."""
        node, cluster = self._node, self._cluster
        if node.must_stop() or cluster.decision:
            return
        node.starter.begin([node.layout.route(stream, 0, 0, 0, node.host) for stream in (STDOUT, STDERR)])
        self._questions.state = "starting" if cluster.placement else "gathering"
        node.starter.finish()
        node.loop.until(lambda: cluster.placement or cluster.decision or node.must_stop())
        self._report.start = start = node.starter.start
        if self._spec.start == "warm" and start.mode == "cold" and not node.must_stop():
            node.warn("cold", f"--start warm is not safe here, so the ranks start cold: {start.reason}")

    def _run_attempt(self, attempt: Attempt) -> Decision:
        node, questions, crew, report = self._node, self._questions, attempt.crew, self._report
        assert self._cluster.placement
        number = self._cluster.placement.attempt
        self._set_attempt(attempt)
        questions.state, questions.attempt = "running", number
        node.log_event("attempt_started", attempt=number)
        with self._gpus.watching(lambda: [seat.child.pid for seat in crew.seats]):
            decision = attempt.run()
            if decision.verdict.kind not in ("ok", "interrupted"):  # the judge may not have heard from this node
                known = decision.verdict.gpu_faults
                known += [fault for fault in self._gpus.faults() or [] if fault not in known]
        judged, questions.state = crew.ranks, "stopping"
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
        self._set_attempt(None)
        return decision

    def _set_attempt(self, attempt: Attempt | None) -> None:
        self._attempt = attempt
        self._control.crew = self._questions.crew = attempt.crew if attempt else None
        if attempt:
            attempt.crew.take_in_probes = self._control.accept

    def _pass_on(self, signum: int) -> None:
        if self._attempt:
            self._attempt.crew.pass_on(signum)

    def _announce_restart(self, decision: Decision, restarts: int, delay: float) -> None:
        node, self._questions.state = self._node, "restarting"
        seconds = time.monotonic() - self._began
        blocks = render_verdict(decision.verdict, seconds, node.relay.own_width, node.relay.own_colour)
        node.relay.say("\n".join(line for block in blocks for line in block))
        if decision.next == "restart":
            node.say(f"restart {restarts} of {self._spec.max_restarts}" + (f" in {delay:g}s" if delay else ""))
        else:
            node.say("the nodes are gathering again")

    def _suspend(self, suspended: bool) -> None:
        self._cluster.suspend(suspended)
        if self._attempt:
            self._attempt.suspend(suspended)
