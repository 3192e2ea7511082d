"""The loop: events from the adapters go into the core, and its commands go back out to them."""

import contextlib
import gc
import os
import resource
import shutil
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from .. import debug_log
from ..core import commands as do
from ..core.job import Job, Phase
from ..core.rules import Rules, Timings
from ..errors import LaunchError
from ..gpu.nccl_logs import nccl_warnings
from ..job.spec import JobSpec
from ..protocol.cluster import Announcement, Heartbeat, Join, JoinRefused, Member, Placement
from ..protocol.codec import Message
from ..protocol.facts import NotNeeded
from ..protocol.observations import FailedSave
from ..protocol.verdicts import Finding, Policy, Verdict
from ..reaper import abilities
from ..render.facts import words_for
from ..render.last_screen import one_line, render_warning
from ..render.wording import word_finding, word_verdict_safely
from ..runs import pruning, slices
from ..runs.remains import warnings_about_killed_rehearsals
from ..runs.report import Report, VerdictReport
from .checkpoints import Checkpoints
from .enclosure import Enclosure
from .gpu_watch import GpuWatch
from .journal import Journal
from .loop import Loop
from .masked_events import masked
from .nodes.agent_client import AgentClient, Aside
from .nodes.lone_node import LoneNode
from .nodes.requeue import Requeuer
from .queries.answers import CommandAnswers
from .queries.control import Control
from .ranks.keeper_client import KeeperClient
from .ranks.local_ranks import LocalRanks
from .ranks.rank import Rank
from .ranks.starter import Starter
from .reporting.conclusion import Conclusion
from .reporting.last_resort import conclude_barely
from .reporting.notifier import Event, Notifier
from .reporting.output import Output
from .signals import listen_for_signals, suspend_ourselves
from .sockets import make_scratch
from .stopping.leftover_watch import LeftoverWatch
from .stopping.save_watch import SaveWatch
from .terminal import terminal_restored

_DESCRIPTORS_A_RANK = 9
_MOST_SAVED_PATHS = 64


def rules_of(spec: JobSpec) -> Rules:
    rendezvous = spec.rendezvous
    stop_on_nan, sees_progress = spec.on_nan in ("stop", "skip"), spec.probe != "off"
    return spec.passed_to(
        Rules,
        policy=spec.passed_to(
            Policy,
            stop_on_nan=stop_on_nan,
            sees_progress=sees_progress,
            is_on_cpu=spec.cpu,
            has_checks=bool(spec.checks),
        ),
        ranks_are_groups=spec.program.kind == "executable",
        has_gpus=bool(spec.devices.uuids),
        has_agent=bool(rendezvous.backend),
        min_nodes=rendezvous.min_nodes,
        max_nodes=rendezvous.max_nodes,
        limits_regathering=not {"timeout", "join_timeout"} & rendezvous.conf.keys(),
        timings=Timings(look=spec.tick),
    )


def check_file_limit(nproc: int) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= most_files < nproc * _DESCRIPTORS_A_RANK + 32:
        raise LaunchError(f"{nproc} ranks need more open files than the limit of {most_files} (ulimit -Hn)")


class Supervisor:
    """Runs one node's job. Create it and call `run` once in the main thread, since it installs signal handlers."""

    def __init__(self, spec: JobSpec, enclosure: Enclosure | None = None) -> None:
        self._enclosure = enclosure
        debug_log.write_to(spec.debug_log)
        check_file_limit(spec.nproc)
        self._spec, self._job = spec, Job(rules_of(spec))
        self._loop = Loop(lambda text: self._output.warn(text, text))
        listen_for_signals(self._loop, spec.stop_signals)
        self._output: Output = Output(spec, self._loop)
        self._conclusion = Conclusion(spec, self._output)
        self._scratch = enclosure.scratch if enclosure else make_scratch(spec.scratch_parent)
        self._checkpoints = Checkpoints(self._loop, self._output)
        wrapper = enclosure.wrapper if enclosure else []
        self._keeper = KeeperClient(self._loop, self._scratch, self._output.warn, wrapper)
        self._starter = Starter(spec, self._loop, self._keeper, self._output)
        self._agent = (
            AgentClient(self._loop, self._keeper, self._output, self._hear_aside) if spec.rendezvous.backend else None
        )
        self._lone_node = LoneNode(spec)
        self._gpus = GpuWatch(spec, self._loop, self._output)
        slurm_job = spec.slurm_job if spec.requeue else None
        self._requeuer = Requeuer(slurm_job.id, self._job, self._loop, self._output) if slurm_job else None
        self._journal: Journal | None = None
        self._attempt: tuple[LocalRanks, SaveWatch, LeftoverWatch] | None = None
        self._earlier_ranks: LocalRanks | None = None
        self._placement: Placement | None = None  # the latest placement that ranks were started in
        self._saved_paths: deque[str] = deque(maxlen=_MOST_SAVED_PATHS)  # the latest, over all attempts
        self._notifier, self._has_stalled = Notifier(spec.notify), False
        self._socket_path = os.path.join(self._scratch, "socket")
        answers = CommandAnswers(self._loop, self._output, self._job, self._judged_ranks, spec.devices.uuids)
        self._control = Control(self._socket_path, self._loop, self._output, self._job, answers, self._tell_agent)

    @property
    def report(self) -> Report | None:
        return self._conclusion.report

    def run(self) -> int:
        job = self._job
        with terminal_restored():
            self._open()
            while job.phase is not Phase.DONE:
                for event in self._loop.wait(job.deadline()):
                    for command in self._handle(event):
                        self._obey(command)
        shutil.rmtree(self._scratch, ignore_errors=True)
        if job.refusal and not job.verdict:
            if self._output.record and not self._enclosure:
                self._output.record.discard_if_unused()
            raise LaunchError(job.refusal.why, job.refusal.exit_code)
        assert self.report
        if self._spec.notify:
            self._notify_of_end(self.report)
        if self._requeuer:
            self._requeuer.finish(self.report.exit_code)
        return self.report.exit_code

    def _is_to_notify(self, verdict: Verdict | None = None) -> bool:
        """True if this node must notify. The first node that is still there does it for all."""
        if not self._spec.notify or (verdict and verdict.facts[0] == NotNeeded()):
            return False
        if self._placement is None:
            return self._spec.rendezvous.node_rank == 0
        lost = verdict.ranks if verdict and verdict.kind == "node_lost" else []
        earlier = (node for node in range(self._placement.node_rank) if node not in self._job.round.released)
        return all(self._placement.first_rank(node) in lost for node in earlier)

    def _notify(self, event: Event, verdict: VerdictReport) -> None:
        report = self._conclusion.so_far(verdict, self._job.past)
        self._notifier.send(
            event,
            report,
            one_line(report, event),
            lambda text: self._loop.call_soon(lambda: self._output.warn_off_the_record(text)),  # may quote the command
        )

    def _notify_of_end(self, report: Report) -> None:
        """Run the --notify command for the end. This comes after the last screen, which must not wait for it."""

        def warn(text: str) -> None:
            with contextlib.suppress(OSError):
                print(render_warning(text, [], 0, colour=False), file=sys.stderr)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            if self._is_to_notify(self._job.verdict):
                line = f"{report.verdict.kind}: {report.verdict.summary}"
                with self._output.shielded("wording"):
                    line = one_line(report, "end")
                self._notifier.send("end", report, line, warn)
            self._notifier.wait()

    def _open(self) -> None:
        output = self._output
        try:
            if self._enclosure:
                output.record, output.layout.root = self._enclosure.record, self._enclosure.log_root
            else:
                output.open_record(self._scratch, self._socket_path)
        except LaunchError as error:
            self._refuse(error)
        if output.record:
            self._journal = Journal(output.record.folder, self._job, output.relay.keep)
        threading.Thread(target=pruning.prune, kwargs={"has_peers": bool(self._agent)}, daemon=True).start()
        self._loop.in_thread(warnings_about_killed_rehearsals, self._warn_of_each)
        if self._spec.cpu:
            output.say("--cpu: CUDA calls go to the CPU and NCCL's to gloo, and torch.compile is off")
        if missing := abilities.missing():
            output.say(f"off on this system: {'; '.join(missing)}")
        self._warn_of_each(self._spec.warnings)

    def _warn_of_each(self, warnings: Sequence[str] | None) -> None:
        for warning in warnings or []:
            self._output.warn(warning, warning)

    def _judged_ranks(self) -> list[Rank]:
        return self._attempt[0].ranks if self._attempt else []

    def _tell_agent(self, message: Message) -> None:
        if self._agent:
            self._agent.tell(message)

    def _tell_of_stall(self, finding: Finding) -> None:
        self._tell_agent(Announcement(finding))
        if not self._has_stalled and self._is_to_notify():
            self._notify(
                "stall",
                VerdictReport("running", finding.ranks, word_finding(finding)[0].summary, 0, where=finding.where),
            )
        self._has_stalled = True

    def _hear_aside(self, message: Aside) -> None:
        if isinstance(message, Announcement):
            self._output.show_finding(message.finding)
        else:
            self._control.hear(message)

    def _refuse(self, error: LaunchError) -> None:
        self._loop.post(JoinRefused(str(error), error.exit_code))

    def _handle(self, event: Message) -> list[Message]:
        now, phase = time.monotonic(), self._job.phase
        with self._output.shielded("masking secrets"):
            event = masked(event)
        if self._journal:
            with self._output.shielded("keeping the journal"):
                self._journal.note(event, now)
        commands = self._job.handle(event, now)
        if self._journal and self._job.phase is not phase:
            self._journal.flush()
        return commands

    def _obey(self, command: Message) -> None:
        output = self._output
        match command:
            case do.RanksCommand() if self._attempt:
                self._obey_for_ranks(command, *self._attempt)
            case do.Gather(attempt, restarts, is_leaving):
                spec = self._spec
                self._gather(Member(output.host, spec.nproc, spec.role, attempt, restarts, is_leaving=is_leaving))
            case do.TellAgent(message):
                self._tell_agent(message)
            case do.PrepareTemplate():
                self._checkpoints.after_moves(self._prepare_template)
            case do.CheckGpus(begins_attempt):
                self._gpus.check(begins_attempt=begins_attempt)
            case do.StartRanks(placement):
                self._start_attempt(placement)
            case do.EndAttempt(verdict) if self._attempt:
                self._end_attempt(self._attempt[0], verdict)
            case do.Sweep():
                self._sweep(command)
            case do.KillKeeper():
                self._keeper.kill()
            case do.Suspend():
                self._set_suspended(True)
                suspend_ourselves()
                self._set_suspended(False)
            case do.OutliveReader():
                output.relay.outlive_reader()
            case do.Say() | do.Warn() | do.ShowFinding() | do.AnnounceRestart():
                with output.shielded("wording"):
                    self._show(command)
            case do.ShowFault(error):
                with output.shielded("judging"):
                    raise error
            case do.WriteReport():
                self._conclude(command)
            case do.AwaitOutput():
                output.relay.tell_when_written()

    def _show(self, command: Message) -> None:
        output = self._output
        match command:
            case do.Say(fact):
                output.say(words_for(fact, []).summary)
            case do.Warn(fact):
                output.warn(fact.tag, words_for(fact, []).summary)
            case do.ShowFinding(finding):
                if output.show_finding(finding) and finding.kind == "stall":
                    self._tell_of_stall(finding)
            case do.AnnounceRestart():
                self._announce(command)

    def _conclude(self, end: do.WriteReport) -> None:
        conclusion = self._conclusion
        with self._output.shielded("writing the report"):
            verdict = self._checkpoints.add_to(end.verdict)
            verdict = self._requeuer.add_to(verdict) if self._requeuer else verdict
            conclusion.write(replace(end, verdict=verdict), self._starter.start)
            return
        conclusion.report = conclude_barely(end, conclusion.report, self._spec.report_path, self._output)

    def _obey_for_ranks(
        self, command: do.RanksCommand, ranks: LocalRanks, saves: SaveWatch, leftovers: LeftoverWatch
    ) -> None:
        match command:
            case do.StartCold(local_rank):
                ranks.launch(local_rank, cold=True)
            case do.PollRanks():
                ranks.look()
            case do.CollectEvidence(request):
                ranks.collect_evidence(request)
            case do.Freeze():
                ranks.freeze()
            case do.LookAtSaves():
                with self._output.shielded("watching checkpoints"):
                    saves.look()
            case do.LookAtLeftovers():
                with self._output.shielded("watching what the script left behind"):
                    leftovers.look()
            case do.AnnounceSignal(is_coming):
                saves.announce_signal(is_coming)
            case do.SignalRanks(local_ranks, signum):
                ranks.signal(local_ranks, signum)
            case do.PassOn(signum):
                sent_at = time.monotonic()
                if ranks.pass_on(signum) and self._requeuer and signum == signal.SIGUSR1:
                    self._requeuer.ranks_were_warned(sent_at)
            case do.WarnOfCutSaves(dumps_are_saves, cause):
                with self._output.shielded("watching checkpoints"):
                    for name, is_atomic in saves.unfinished(dumps_are_saves).items():
                        failed = FailedSave(name, cause, is_whole=is_atomic)
                        self._output.show_finding(Finding(FailedSave.tag, [], [failed], name))

    def _prepare_template(self) -> None:
        if self._job.phase in (Phase.GATHERING, Phase.STARTING):  # the job may have been stopped since it was asked for
            self._starter.prepare(self._output.routes(0, 0, 0))

    def _gather(self, member: Member) -> None:
        self._starter.begin_attempt(member.attempt)
        if self._agent:
            self._agent.tell(Join(self._spec.rendezvous, member, self._spec.debug_log))
            return
        try:
            self._loop.post(self._lone_node.gather(member))
        except LaunchError as error:
            self._refuse(error)

    def _start_attempt(self, placement: Placement) -> None:
        self._output.log_event("attempt_started", attempt=placement.attempt)
        self._placement = placement
        self._starter.begin_attempt(placement.attempt)  # a node that joins late has not been told before
        ranks = LocalRanks(
            self._spec,
            placement,
            self._loop,
            self._keeper,
            self._starter,
            self._output,
            self._scratch,
            self._lone_node.store_socket,
            self._saved_paths,
            self._checkpoints.aftermath,
        )
        if self._earlier_ranks:
            ranks.inherit_from(self._earlier_ranks)
        elif self._spec.slurm_job and self._spec.requeues and placement.node_rank == 0:
            slices.inherit(self._spec.slurm_job, [started.rank.view for started in ranks.started])
        if self._requeuer:
            self._requeuer.begin_attempt(ranks)
        self._earlier_ranks = ranks
        leftovers = LeftoverWatch(self._loop, self._keeper, placement.attempt)
        self._attempt = ranks, SaveWatch(self._loop, ranks, self._saved_paths), leftovers
        self._gpus.watch(lambda: [child.pid for child in ranks.children])
        ranks.start()

    def _end_attempt(self, ranks: LocalRanks, verdict: Verdict) -> None:
        output, self._attempt = self._output, None
        if self._requeuer:
            self._requeuer.end_attempt()
        ranks.close()
        if self._spec.slurm_job and self._placement and self._placement.node_rank == 0:
            with output.shielded("keeping notes for the next slice"):
                slices.leave(self._spec.slurm_job, [started.rank.view for started in ranks.started])
        self._gpus.end_attempt([child.pid for child in ranks.children])
        with output.shielded("writing the report"):
            self._conclusion.note_attempt(ranks)
        is_one_node = self._placement is None or len(self._placement.members) == 1
        if not self._spec.rehearsal:  # a rehearsal's paths are the sandbox's, and not the files that we see
            with output.shielded("looking at checkpoints"):
                everyone = [*ranks.all_ranks, *ranks.workers.unjudged]
                self._checkpoints.end_attempt(verdict, everyone, is_one_node=is_one_node)
        output.log_event("attempt_ended", attempt=ranks.attempt, verdict=verdict.kind)
        if self._spec.nccl_logs:
            logs = [output.layout.nccl_log(ranks.attempt, local_rank) for local_rank in range(self._spec.nproc)]
            with output.shielded("reading NCCL's logs"):
                self._warn_of_each(nccl_warnings(logs))

    def _sweep(self, sweep: do.Sweep) -> None:
        if sweep.scope == "all":
            self._starter.abandon()
        spare = filter(None, [self._agent.child if self._agent else None, self._starter.template])
        self._keeper.sweep(sweep, spare, self._attempt[0].children if self._attempt else [])

    def _set_suspended(self, suspended: bool) -> None:
        self._tell_agent(Heartbeat(suspended))
        if self._attempt:
            self._attempt[0].set_suspended(suspended)

    def _announce(self, restart: do.AnnounceRestart) -> None:
        self._output.show_verdict(self._checkpoints.add_to(restart.decision.verdict), self._conclusion.seconds)
        if restart.decision.next == "restart":
            delay = f" in {restart.delay:g}s" if restart.delay else ""
            self._output.say(f"restart {restart.restarts} of {self._spec.max_restarts}{delay}")
        else:
            self._output.say("the nodes are gathering again")
        verdict = word_verdict_safely(self._output.withheld.restore(restart.decision.verdict))
        self._conclusion.note_restart(verdict, self._job.past)
        if self._is_to_notify(restart.decision.verdict):
            self._notify("restart", verdict)
        gc.collect()  # an attempt is a web of callbacks, and a quiet supervisor seldom collects by itself
