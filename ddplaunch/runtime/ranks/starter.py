"""Starts ranks and the store: forked from the template where that is safe, cold otherwise."""

import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ...console.layout import Route
from ...console.stream import Stream
from ...core.events import TemplateSettled
from ...job import ranks
from ...job.checks import is_plain_interpreter
from ...job.spec import STDERR, STDOUT, JobSpec
from ...protocol.codec import Message
from ...protocol.settings import Role, Settings
from ...protocol.template import HANDSHAKE_FD, OUTPUT_MARK, TEMPLATE_NAME, Fork, Orders, ScoutReport
from ...protocol.wire import SERVICE_FD, Channel
from ...reaper import linux, tree
from ...runs.report import Start
from ..loop import Loop
from ..reporting.output import Output
from .keeper_client import Child, KeeperClient

_LOOK_EVERY = 0.5
_STOPPED_LIMIT, _IDLE_LIMIT = 2.0, 30.0
_MOST_IMPORT_OUTPUT = 1 << 16
_UNFINISHED = "the template did not finish its imports"

OnChange = Callable[[Child], None]


def settings_for(spec: JobSpec, role: Role) -> Settings:
    is_elastic = spec.rendezvous.min_nodes < spec.rendezvous.max_nodes
    may_restart = spec.max_restarts > 0 or is_elastic or spec.slurm_job is not None
    return spec.passed_to(Settings, role=role, level=spec.probe, may_restart=may_restart, ranks=spec.nproc)


def _why_always_cold(spec: JobSpec) -> str:
    program = spec.program
    reasons = {
        "--start cold": spec.start == "cold",
        "--probe off": spec.probe == "off",
        "--debugpy": spec.debugpy is not None,
        "--no-python": program.kind == "executable",
        "forking ranks needs a /proc of our own pid namespace": not linux.has_proc(),
        "forking ranks needs a kernel with subreapers": not linux.has_subreapers(),
        "libraries size their thread pools at import, after --numa-binding": bool(spec.devices.cpus),
        "each rank runs a different script": ranks.expand(program.target, 0) != ranks.expand(program.target, 1),
        f"{program.python} is a wrapper, not an interpreter": not is_plain_interpreter(program.python),
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


class Starter:
    """Owns the template. The loop's thread calls `prepare`, and starts ranks only after `TemplateSettled`."""

    def __init__(self, spec: JobSpec, loop: Loop, keeper: KeeperClient, output: Output) -> None:
        self._spec, self._loop, self._keeper, self._relay, self._warn = spec, loop, keeper, output.relay, output.warn
        self._environment = ranks.job_environment(spec)
        self._channel: Channel | None = None
        self._streams: list[Stream] = []
        self._report: ScoutReport | None = None
        self._scout: Child | None = None
        self.template: Child | None = None
        self._printed = {STDOUT: bytearray(), STDERR: bytearray()}
        self.start = Start(reason=_why_always_cold(spec))
        self._is_awaited = False
        self._forks: list[Child] = []  # forks that were asked for and have not started yet
        self._work: object = None  # the CPU time and I/O of the template's processes at the last look
        self._idle_looks, self._next_look = 0, 0.0
        loop.after_each_turn(self._watch_template)

    @property
    def is_warm(self) -> bool:
        return bool(self._channel and not self._channel.closed and self._report and self._report.libraries)

    @property
    def has_torch(self) -> bool:
        return self.is_warm and bool(self._report and self._report.has_torch)

    @property
    def import_output(self) -> list[bytes]:
        """What the template's imports have printed, on stdout and on stderr."""
        return [bytes(text).rpartition(OUTPUT_MARK)[0].replace(OUTPUT_MARK, b"") for text in self._printed.values()]

    def begin_attempt(self, number: int) -> None:
        """Add --restart-args on a restart, and drop the template: it may have read the script's old arguments."""
        if number and (added := self._spec.restart_arguments):
            program = replace(self._spec.program, arguments=self._spec.program.arguments + added)
            self._spec = replace(self._spec, program=program, restart_arguments=())
            self._discard_template()
            self.start = Start(reason=_why_always_cold(self._spec) or "--restart-args")

    def prepare(self, routes: Sequence[Route]) -> None:
        """Set the scout going, unless the report that we have still fits the script."""
        known, self._is_awaited = self._report, True
        still_fits = known and known.is_current() and (self.is_warm or not known.libraries)
        if _why_always_cold(self._spec) or still_fits:
            self._settle()
        else:
            self._discard_template()
            self._spawn_scout(routes)

    def abandon(self) -> None:
        self._is_awaited = False

    def _settle(self) -> None:
        if not self._is_awaited:
            return
        self._is_awaited = False
        if self._channel:
            self._relay.drain(self._streams)
            for stream in self._streams:
                stream.flush()
            report = self._report or ScoutReport(limit=_UNFINISHED)
            if self.is_warm:
                self.start = Start("warm", report.limit, report.libraries)
            else:
                self.start = Start("cold", report.limit)
                self._discard_template()
                self._report = report
        if self._spec.start == "warm" and not self.is_warm:
            self._warn("cold", f"--start warm is not safe here, so the ranks start cold: {self.start.reason}")
        self._loop.post(TemplateSettled())

    def _watch_template(self) -> None:
        """Give up on an awaited template that is stopped or idle. One that computes, reads or writes is left alone."""
        now = time.monotonic()
        self._forks = [fork for fork in self._forks if not (fork.pid or fork.is_over)]
        if not (self._channel and (self._forks or not self._report)):
            self._idle_looks, self._next_look = 0, now + _LOOK_EVERY
            return
        if now >= self._next_look:
            self._next_look = now + _LOOK_EVERY
            own = [process for process in tree.descendants(self._keeper.pid) if process.name == TEMPLATE_NAME]
            family = {*own, *(helper for process in own for helper in tree.descendants(process.pid))}
            work = {process.pid: (linux.cpu_seconds(process.pid), linux.io(process.pid)) for process in family}
            self._work, self._idle_looks = work, self._idle_looks + 1 if work == self._work else 0
            is_stopped = any(process.state in "Tt" for process in own)
            if self._idle_looks * _LOOK_EVERY >= (_STOPPED_LIMIT if is_stopped else _IDLE_LIMIT):
                self._go_cold("is stopped" if is_stopped else f"has done nothing for {_IDLE_LIMIT:.0f}s")
        self._loop.wake_at(self._next_look)

    def _go_cold(self, trouble: str) -> None:
        reason = f"the template, from which ranks are forked, {trouble}"
        self._warn("template", f"{reason}, so the ranks start cold")
        self._keeper.disown(self._forks)
        self._discard_template()
        self._report, self.start = ScoutReport(limit=reason), Start(reason=reason)
        self._settle()

    def _spawn_scout(self, routes: Sequence[Route]) -> None:
        spec, program, self.start = self._spec, self._spec.program, Start(reason=_UNFINISHED)
        fixed = ranks.fixed_variables(spec)
        varying = [name for name in ranks.RANK_VARIABLES if name not in fixed]
        if spec.devices.virtual_local_rank:
            varying += [spec.devices.mask_variable, "CUDA_VISIBLE_DEVICES"]
        if spec.nccl_logs:
            varying.append("NCCL_DEBUG_FILE")
        arguments_differ = any(ranks.expand(word, 0) != ranks.expand(word, 1) for word in program.arguments)
        shared = {key: value for key, value in self._environment.items() if key not in varying} | fixed
        self._streams = [self._relay.open_capture(r, self._printed[r.stream], _MOST_IMPORT_OUTPUT) for r in routes]
        (ours, theirs), (for_keeper, for_template) = socket.socketpair(), socket.socketpair()
        with theirs, for_keeper, for_template:
            fds = {STDOUT: self._streams[0].rank_end, STDERR: self._streams[1].rank_end}
            fds |= {SERVICE_FD: theirs.fileno(), HANDSHAKE_FD: for_template.fileno()}
            self._scout = self._spawn(ranks.command(program, 0), settings_for(spec, "template").added_to(shared), fds)
            self.template = self._keeper.adopt(for_keeper.fileno())
        for stream in self._streams:
            stream.close_rank_end()
        self._channel = Channel(ours)
        self._loop.listen(self._channel, self._take_report, self._settle)
        orders = Orders(program.target, program.kind == "module", varying, arguments_differ)
        self._channel.send(orders, wait=False)

    def _take_report(self, message: Message) -> None:
        if isinstance(message, ScoutReport):
            self._report = message
            self._settle()

    def _discard_template(self) -> None:
        if self._channel:
            self._loop.drop(self._channel)
        for stream in self._streams:
            self._relay.close(stream)
        self._keeper.signal(filter(None, [self._scout, self.template]), signal.SIGKILL, groups=True)
        for captured in self._printed.values():
            captured.clear()
        self._channel, self._report, self._scout, self.template, self._streams = None, None, None, None, []

    def _spawn(
        self,
        argv: list[str],
        env: dict[str, str],
        fds: dict[int, int],
        on_change: OnChange | None = None,
        cpus: Sequence[int] = (),
    ) -> Child:
        with open(os.devnull) as nothing:
            stdin = {0: nothing.fileno()} if self._spec.program.kind == "run_path" else {}
            return self._keeper.spawn(argv, env, stdin | fds, on_change, cpus)

    def _fork(self, request: Fork, fds: Sequence[int], on_change: OnChange | None) -> Child:
        assert self._channel
        for_keeper, for_fork = socket.socketpair()
        with for_keeper, for_fork:
            self._channel.send(request, [for_fork.fileno(), *fds], wait=False)
            self._forks.append(self._keeper.adopt(for_keeper.fileno(), on_change))
        return self._forks[-1]

    def start_rank(
        self,
        local_rank: int,
        variables: Mapping[str, str],
        settings: Settings,
        streams: Sequence[Stream],
        on_change: OnChange,
        *,
        cold: bool,
    ) -> Child:
        program, ends = self._spec.program, [stream.rank_end for stream in streams]
        if self.is_warm and not cold:
            return self._fork(Fork(settings, dict(variables), ranks.arguments(program, local_rank)), ends, on_change)
        environment = self._environment | dict(variables)
        if self._spec.probe != "off":
            environment = settings.added_to(environment)
        cpus = self._spec.devices.cpus[local_rank] if self._spec.devices.cpus else ()
        return self._spawn(
            ranks.command(program, local_rank), environment, {STDOUT: ends[0], STDERR: ends[1]}, on_change, cpus
        )

    def start_store(self, listener: socket.socket, on_change: OnChange, *, is_retry: bool) -> Child:
        settings, python = settings_for(self._spec, "store"), sys.executable if is_retry else self._spec.program.python
        if self.has_torch and not is_retry:
            return self._fork(Fork(settings), [listener.fileno()], on_change)
        command = [python if is_plain_interpreter(python) else sys.executable, "-c", "'ddplaunch store'"]
        return self._keeper.spawn_service(command, settings.added_to(self._environment), listener.fileno(), on_change)
