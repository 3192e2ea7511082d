"""Starts ranks and the store: forked from the template where that is safe, cold otherwise."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ..job import ranks
from ..job.checks import is_plain_interpreter
from ..job.spec import STDERR, STDOUT, JobSpec
from ..loop import Loop
from ..output.layout import Route
from ..output.relay import Relay
from ..output.report import Start
from ..output.stream import Stream
from ..process import linux
from ..process.plan import Plan
from ..rank.settings import Settings
from ..wire import SERVICE_FD, Channel, Message, decode
from .keeper_link import Child, KeeperLink

_PLAN_WAIT, _IMPORT_WAIT = 30.0, 300.0
_MOST_IMPORT_OUTPUT = 1 << 16

OnChange = Callable[[Child], None]


def _why_always_cold(spec: JobSpec) -> str:
    program = spec.program
    reasons = {
        "--start cold": spec.start == "cold",
        "--no-python": program.kind == "executable",
        "forking ranks needs Linux and its /proc": not linux.has_proc(),
        "libraries size their thread pools at import, after --numa-binding": bool(spec.devices.cpus),
        "each rank runs a different script": ranks.expand(program.target, 0) != ranks.expand(program.target, 1),
        f"{program.python} is a wrapper, not an interpreter": not is_plain_interpreter(program.python),
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


class Starter:
    def __init__(
        self, spec: JobSpec, loop: Loop, keeper: KeeperLink, relay: Relay, give_up: Callable[[], bool]
    ) -> None:
        self._spec, self._loop, self._keeper, self._relay, self._give_up = spec, loop, keeper, relay, give_up
        self._environment = ranks.job_environment(spec)
        self._plan: Plan | None = None
        self._routes: Sequence[Route] = ()
        self._channel: Channel | None = None
        self._streams: list[Stream] = []
        self._answer: Message | None = None
        self.template: Child | None = None
        self.import_output = {STDOUT: bytearray(), STDERR: bytearray()}
        self.start = Start(reason=_why_always_cold(spec))

    @property
    def is_warm(self) -> bool:
        return bool(self._channel and not self._channel.closed and self._answer and self._answer["event"] == "ready")

    def begin(self, routes: Sequence[Route]) -> None:
        """Set the template importing, unless the one we have still fits the script."""
        self._routes = routes
        if _why_always_cold(self._spec):
            return
        if self._plan is None or not self._plan.is_current():
            plan = self._loop.offload(self._read_plan, _PLAN_WAIT, self._give_up)
            plan = plan or Plan(limit=f"{self._spec.program.python} could not read the script ahead")
            if self._plan is None or replace(plan, sources={}) != replace(self._plan, sources={}):
                self._discard_template()
            self._plan = plan
        if self._plan.imports and not self.is_warm:
            self._spawn_template(self._plan)

    def finish(self) -> None:
        """Wait for the template. If an import spoils it, try again without that import and those after it."""
        plan = self._plan
        while plan and plan.imports and not self.is_warm and not self._give_up():
            channel = self._channel
            self._loop.until(lambda: self._answer or not channel or channel.closed or self._give_up(), _IMPORT_WAIT)  # noqa: B023
            self._relay.drain(self._streams)
            if self.is_warm or self._give_up():
                break
            answer = self._answer or {"step": 0, "why": "the template did not finish its imports"}
            plan.steps, plan.limit = plan.steps[: answer.get("step", 0)], answer.get("why", "the template died")
            self._discard_template()
            if plan.imports:
                self._spawn_template(plan)
        for stream in self._streams:
            stream.flush()
        if plan:
            self.start = Start("warm", plan.limit, plan.libraries) if self.is_warm else Start("cold", plan.limit)

    def _read_plan(self) -> Plan:
        program = self._spec.program
        environment = Settings("plan", arguments=[program.kind, program.target]).added_to(self._environment)
        done = subprocess.run(
            [program.python, "-c", ""],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PLAN_WAIT,
        )
        return decode(Plan, json.loads(done.stdout.splitlines()[-1]))

    def _spawn_template(self, plan: Plan) -> None:
        self._discard_template()
        spec = self._spec
        self._streams = [
            self._relay.open_capture(r, self.import_output[r.stream], _MOST_IMPORT_OUTPUT) for r in self._routes
        ]
        environment = Settings("template", on_nan=spec.on_nan).added_to(self._environment)
        ours, theirs = socket.socketpair()
        with theirs:
            fds = {STDOUT: self._streams[0].rank_end, STDERR: self._streams[1].rank_end, SERVICE_FD: theirs.fileno()}
            self.template = self._spawn(ranks.command(spec.program, 0), environment, fds)
        for stream in self._streams:
            stream.close_rank_end()
        self._channel = Channel(ours)
        self._loop.listen(self._channel, lambda answer: setattr(self, "_answer", answer), lambda: None)
        varying = [*ranks.RANK_VARIABLES, *([spec.devices.mask_variable] * spec.devices.virtual_local_rank)]
        self._channel.send({"plan": plan, "rank_variables": varying}, wait=False)

    def _discard_template(self) -> None:
        if self._channel:
            self._loop.drop(self._channel)
        for stream in self._streams:
            self._relay.close(stream)
        if self.template:
            self._keeper.signal([self.template], signal.SIGKILL)
        for captured in self.import_output.values():
            captured.clear()
        self._channel, self._answer, self.template, self._streams = None, None, None, []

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

    def _fork(self, request: Message, fds: Sequence[int], on_change: OnChange | None) -> Child:
        assert self._channel
        for_keeper, for_fork = socket.socketpair()
        with for_keeper, for_fork:
            self._channel.send(request, [for_fork.fileno(), *fds], wait=False)
            return self._keeper.adopt(for_keeper.fileno(), on_change)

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
            request = {"settings": settings, "env": variables, "arguments": ranks.arguments(program, local_rank)}
            return self._fork(request, ends, on_change)
        environment = settings.added_to(self._environment | dict(variables))
        cpus = self._spec.devices.cpus[local_rank] if self._spec.devices.cpus else ()
        return self._spawn(
            ranks.command(program, local_rank), environment, {STDOUT: ends[0], STDERR: ends[1]}, on_change, cpus
        )

    def start_store(self, listener: socket.socket, on_change: OnChange, *, is_retry: bool) -> Child:
        settings, python = Settings("store"), sys.executable if is_retry else self._spec.program.python
        if self.is_warm and self._plan and set(self._plan.libraries) != {"numpy"} and not is_retry:
            return self._fork({"settings": settings}, [listener.fileno()], on_change)
        command = [python if is_plain_interpreter(python) else sys.executable, "-c", "'ddplaunch store'"]
        return self._keeper.spawn_service(command, settings.added_to(self._environment), listener.fileno(), on_change)
