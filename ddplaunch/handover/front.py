"""The front: runs the command once under a keeper, hears of its jobs, and sees that nothing is left of it.

Each Python of the command gets `hooks.py`. Where that finds a launcher about to start ranks, it starts an ordinary
supervisor in their place (`cli/handed_job.py`), which calls the front before and after its job.
"""

import contextlib
import functools
import math
import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence

from ..core import events
from ..core.commands import Sweep
from ..core.leftovers import LeftoverWait
from ..core.rules import Rules, Timings
from ..job.spec import JobSpec
from ..masking import mask_text
from ..protocol.codec import Message, loads
from ..protocol.wire import Channel
from ..reaper import launchers, linux, tree
from ..runs.report import Report
from ..runtime.loop import Loop
from ..runtime.ranks.keeper_client import Child, KeeperClient
from ..runtime.signals import listen_for_signals, suspend_ourselves
from ..runtime.sockets import Listener, make_scratch
from ..runtime.stopping.leftover_watch import LeftoverWatch
from . import advice
from .messages import Launch, LaunchEnded, LauncherSignalled, NotTaken, Proceed, ToRehearse, stderr_identity
from .order import Order
from .result import CommandResult, EndedJob
from .shown_gpus import write_nvidia_smi

_LOOK_EVERY = 0.5


def must_watch(spec: JobSpec) -> bool:
    return bool(spec.stops_at or spec.requires or spec.max_steps or spec.smoke or spec.checks)


def say(text: str) -> None:
    from ..render.last_screen import render_remark  # imported late, to start the command sooner

    print(render_remark(text, 0), file=sys.stderr, flush=True)


class Front:
    """One run of the command, which is `spec`'s program. Only the main thread enters it, and calls `run` once."""

    def __init__(
        self, spec: JobSpec, order: Order, wrapper: Sequence[str] = (), serve: Callable[[], None] | None = None
    ) -> None:
        """`wrapper` puts the command into a sandbox. `serve` then answers that sandbox in each turn of the loop."""
        self._serve_sandbox = serve
        self._spec, self._order, self._loop = spec, order, Loop(lambda text: say(f"warning: {text}"))
        listen_for_signals(self._loop, [*spec.stop_signals, signal.SIGWINCH])
        self._scratch = make_scratch(spec.scratch_parent)
        self._keeper = KeeperClient(self._loop, self._scratch, lambda _, text: say(f"warning: {text}"), wrapper)
        self._listener = Listener(self._loop, os.path.join(self._scratch, "front"), self._serve)
        self._command = Child("")
        self._jobs: dict[Channel, tuple[Launch, int]] = {}  # the running jobs, with their supervisors' pids
        self._watch = LeftoverWatch(self._loop, self._keeper, 0)
        self._rules = Rules(0, leftover_timeout=spec.leftover_timeout)
        self._leftovers: LeftoverWait | None = None
        self._outlived_a_job: set[int] = set()
        self._stopped_at, self._give_up_at = math.inf, math.inf
        self.result = CommandResult()
        self.to_rehearse: ToRehearse | None = None

    def run(self, command: Sequence[str], variables: Mapping[str, str]) -> CommandResult:
        if self._order.shown_gpus:
            write_nvidia_smi(self._scratch, self._order.shown_gpus)
        environment = self._order._replace(socket=self._listener.path).added_to({**self._environment(), **variables})
        self._command = self._keeper.spawn(command, environment, {}, lambda _: self._look())
        next_look = time.monotonic() + _LOOK_EVERY
        while not self._is_over():
            for event in self._wait(min(next_look, self._give_up_at if not self._jobs else math.inf)):
                match event:
                    case events.Signalled(signum):
                        self._take_signal(signum)
                    case events.LeftoversSeen(_, leftovers) if self._leftovers:
                        self._leftovers.see(leftovers, time.monotonic())
                        if any(self._may_yet_train(process.pid) for process in leftovers):
                            self._leftovers.worked_at = self._leftovers.clock
                    case events.KeeperDied(code):
                        self._command.exit_code = code or 1
                        self.give_up()
                    case events.Tick():
                        next_look = time.monotonic() + _LOOK_EVERY
                        self._look()
        self.result.code = 1 if self._command.failure else self._command.exit_code
        if self._leftovers:
            self.result.ended = self._leftovers.remaining(self._rules)
        if self._give_up_at:  # 0 after `give_up`, which allows no warning
            self._sweep(Sweep(1, "attempt"))  # this sweep sends SIGTERM before it kills
        self._sweep(Sweep(2, "all"))
        shutil.rmtree(self._scratch, ignore_errors=True)
        return self.result

    def give_up(self) -> None:
        """Have the command killed without a warning."""
        self._give_up_at = 0.0

    def _wait(self, deadline: float) -> list[Message]:
        if self._serve_sandbox:
            self._serve_sandbox()
            self._loop.wake()
        return self._loop.wait(deadline)

    def _environment(self) -> dict[str, str]:
        """Return the command's variables, with the GPUs that it may use. The NCCL flags are applied to each job."""
        masks = {name: value for name, value in self._spec.environment.items() if name.endswith("_VISIBLE_DEVICES")}
        if self._order.shown_gpus:
            masks = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(self._order.shown_gpus)))}
        return {name: value for name, value in {**os.environ, **masks}.items() if value is not None}

    def _is_over(self) -> bool:
        now = time.monotonic()
        if self._jobs:
            return False
        if now >= self._give_up_at:
            return True
        if not self._command.is_over:
            return False
        if self.result.stop_signal:  # a shell dies at once, and its children may still be saving
            signalled = [process for process in self._keeper.strays() if process.group == self._command.pid]
            return all(linux.catches(process.pid, self.result.stop_signal) is False for process in signalled)
        if self._leftovers is None:
            self._leftovers = LeftoverWait(now)
            self._watch.look()
        was_mentioned, is_over = self._leftovers.is_mentioned, self._leftovers.is_over(now, self._rules, [])
        if self._leftovers.is_mentioned and not was_mentioned:
            names = ", ".join(process.name for process in self._leftovers.remaining(self._rules))
            say(f"the command has ended; waiting for what it has left running: {names}")
        return is_over

    def _may_yet_train(self, pid: int) -> bool:
        """True for a leftover with torch loaded, as of `nohup torchrun &`. One that has outlived a job is a server."""
        return pid not in self._outlived_a_job and linux.has_loaded(pid, "libtorch_python.so")

    def _sweep(self, sweep: Sweep) -> None:
        self._keeper.sweep(sweep)
        limit = time.monotonic() + Timings.sweep
        while True:
            for event in self._wait(limit):
                if isinstance(event, events.Swept):
                    self.result.survivors += event.survivors
                    return
                if isinstance(event, events.Tick):
                    self._keeper.kill()
                    limit = math.inf

    def _look(self) -> None:
        if self._leftovers:
            self._watch.look()
        if not self.result.not_taken:
            self._listener.accept()
            others = tree.descendants(self._keeper.pid, spare=self._supervisors)
            if launcher := launchers.find_launcher(others, os.environ.get(launchers.ERROR_FILE)):
                self._note(NotTaken(*advice.about_hidden_launcher(launcher)))

    def _note(self, missed: NotTaken) -> None:
        missed = NotTaken(mask_text(missed.what), mask_text(missed.fix))
        if all(missed.what != other.what for other in self.result.not_taken):
            self.result.not_taken.append(missed)
            if must_watch(self._spec):
                self._stop(signal.SIGTERM)
            else:
                say(f"warning: {missed.what}. {missed.fix}")

    # ---- Calls from the command's processes

    def _serve(self, connection: socket.socket, pid: int) -> None:
        channel = Channel(connection)
        lost = LaunchEnded(1, error="the job's supervisor was killed")
        hear = functools.partial(self._hear, channel, pid)
        self._loop.listen(channel, hear, lambda: self._end_job(channel, lost))()

    def _hear(self, channel: Channel, pid: int, message: Message) -> None:
        answer = Proceed()
        match message:
            case Launch() if self._stopped_at < math.inf:
                answer.stop_signal = self.result.stop_signal or signal.SIGTERM
            case Launch():
                self._jobs[channel], self._leftovers = (message, pid or message.pid), None
                answer.shares_stderr = message.stderr == stderr_identity()
            case ToRehearse():
                self.to_rehearse = self.to_rehearse or message
                self.give_up()
                return
            case LaunchEnded():
                self._end_job(channel, message)
            case LauncherSignalled() if not must_watch(self._spec):  # a job that was cut short has proved nothing
                self.result.signalled.add(message.supervisor)
            case NotTaken():
                self._note(message)
                if must_watch(self._spec):  # the caller gets no answer, and so waits until it is stopped
                    return
        channel.send(answer, wait=False)

    def _end_job(self, channel: Channel, end: LaunchEnded) -> None:
        if channel not in self._jobs:
            return
        launch = self._jobs.pop(channel)[0]
        program = launch.words[launch.words.index("--") + 1 :] if "--" in launch.words else launch.words
        self._outlived_a_job = {process.pid for process in tree.descendants(self._keeper.pid)}
        report = loads(Report, end.report) if end.report else None
        self.result.jobs.append(EndedJob(program, end.code, report, end.error, launch.pid))
        if self._stopped_at < math.inf and not self._jobs:
            self._stop_command(self.result.stop_signal or signal.SIGTERM)

    # ---- Signals

    def _take_signal(self, signum: int) -> None:
        if signum in self._spec.stop_signals:
            self.result.stop_signal = self.result.stop_signal or signum
            self._stop(signum)
        elif signum == signal.SIGTSTP:
            self._signal_all(signal.SIGSTOP)
            suspend_ourselves()
            self._signal_all(signal.SIGCONT)
        else:  # the jobs get any other signal, and so does the command unless it would die of it
            catches = linux.catches(self._command.pid, signum) and not self._is_a_launcher(self._command.pid)
            self._keeper.signal([self._command] if catches else [], signum, pids=self._supervisors)

    @property
    def _supervisors(self) -> list[int]:
        return [pid for _, pid in self._jobs.values()]

    def _is_a_launcher(self, pid: int) -> bool:
        """True for the parent of a supervisor. It passes signals on, so the supervisor would get ours twice."""
        return any(child.pid in self._supervisors for child in linux.children(pid))

    def _signal_all(self, signum: int) -> None:
        for process in tree.descendants(self._keeper.pid):
            linux.send_signal(process, signum)

    def _stop(self, signum: int) -> None:
        """Stop the jobs, and the command after them: a tool that is interrupted may kill its launcher in mid-save."""
        now = time.monotonic()
        self._stopped_at = min(self._stopped_at, now)
        if signum == signal.SIGINT and now - self._stopped_at > Timings.same_keypress:
            self._give_up_at = now
        # A supervisor that srun has started is no descendant, and gets the signal only through the command.
        within_reach = {process.pid for process in tree.descendants(self._keeper.pid)}
        self._keeper.signal([], signum, pids=self._supervisors)
        if not (self._jobs and within_reach.issuperset(self._supervisors)):
            self._stop_command(signum)

    def _stop_command(self, signum: int) -> None:
        self._give_up_at = min(self._give_up_at, time.monotonic() + self._spec.shutdown_timeout)
        if self._command.pid and not self._command.is_over:
            with contextlib.suppress(OSError):  # not through the keeper: a shell would get to its next line first
                os.killpg(self._command.pid, signum)
        else:
            self._keeper.signal([self._command], signum, groups=True)
