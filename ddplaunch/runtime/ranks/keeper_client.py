"""The supervisor's end of the keeper, and its stand-in if the keeper dies."""

import contextlib
import math
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ...core import events
from ...core.commands import Sweep
from ...protocol import keeper as messages
from ...protocol.codec import Message
from ...protocol.wire import SERVICE_FD, Channel
from ...reaper import linux, tree
from ...reaper.services import own_command
from ..loop import Loop

_LOOK_EVERY, _LOOKS_AT_STOPPED = 0.25, 6
_NO_ANSWER = "the keeper, the ranks' parent process, did not answer"


@dataclass(eq=False)
class Child:
    """A process that the keeper was asked to start or adopt. `KeeperClient` updates it in the loop's thread."""

    name: str
    on_change: Callable[["Child"], None] | None = None
    pid: int = 0
    exit_code: int | None = None
    exited_at: float = 0.0
    failure: str = ""  # why it could not be started

    @property
    def is_over(self) -> bool:
        return self.exit_code is not None or bool(self.failure)


class KeeperClient:
    """Starts the keeper, sends it orders and tracks its children. Only the loop's thread enters it."""

    def __init__(self, loop: Loop, scratch: str, warn: Callable[[str, str], None], wrapper: Sequence[str] = ()) -> None:
        """`wrapper` is a command of this Python that goes on to become the keeper."""
        self._loop, self._warn = loop, warn
        self._looks_at_stopped, self._next_look = 0, math.inf
        self._ignored: list[int] = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else []  # nohup
        self._children: dict[str, Child] = {}
        self._count = 0
        self._sweep: Sweep | None = None  # the sweep that is not yet answered
        self._own_sweep: tree.ProcessSweep | None = None
        self._is_closing = False
        self.exit_code: int | None = None
        # What a shell started before it became us, `> >(tee log)` for one, is not ours to kill.
        self._inherited = [process.pid for process in linux.children(os.getpid())]
        linux.become_subreaper()
        self._mark = tree.mark_for(scratch)
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.set_inheritable(True)
            command = [*wrapper, *own_command("ddplaunch.reaper.keeper", "-I", "-S"), str(theirs.fileno()), scratch]
            blocked = signal.valid_signals()  # the keeper starts with signals blocked, until it has its handlers
            self.pid = os.posix_spawn(sys.executable, command, os.environ, setsigmask=blocked)
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        # We raise the limit only now, so that ranks get the user's own. A container's may be too high to set.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._channel = Channel(ours)
        self._read = loop.listen(self._channel, self._on_message, self._on_keeper_gone)
        loop.on_signal(signal.SIGCHLD, self._on_child_changed)
        loop.after_each_turn(self._continue_if_stopped)

    @property
    def is_dead(self) -> bool:
        return self.exit_code is not None

    def _send(self, message: Message, fds: Sequence[int] = ()) -> None:
        if not self.is_dead:
            self._channel.send(message, fds, wait=False)

    def _new_child(self, on_change: Callable[[Child], None] | None) -> Child:
        self._count += 1
        child = Child(str(self._count), on_change, failure="the keeper died" if self.is_dead else "")
        self._children[child.name] = child
        return child

    def spawn(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        fds: Mapping[int, int],
        on_change: Callable[[Child], None] | None = None,
        cpus: Sequence[int] = (),
    ) -> Child:
        """`fds` maps the child's descriptor numbers to ours."""
        child = self._new_child(on_change)
        request = messages.SpawnChild(child.name, list(argv), dict(env), list(fds), list(cpus), self._ignored)
        self._send(request, list(fds.values()))
        return child

    def spawn_service(
        self, argv: Sequence[str], env: Mapping[str, str], fd: int, on_change: Callable[[Child], None] | None = None
    ) -> Child:
        """Start a helper that has `fd` for its socket, and no input or output."""
        with open(os.devnull, "r+") as nothing:
            return self.spawn(argv, env, dict.fromkeys((0, 1, 2), nothing.fileno()) | {SERVICE_FD: fd}, on_change)

    def adopt(self, handshake: int, on_change: Callable[[Child], None] | None = None) -> Child:
        child = self._new_child(on_change)
        self._send(messages.AdoptChild(child.name), [handshake])
        return child

    def disown(self, children: Iterable[Child]) -> None:
        """Make sure that those of the children that are still to be adopted never run."""
        self._send(messages.DisownChildren(_names(children)))

    def signal(self, children: Iterable[Child], *signals: int, groups: bool = False, pids: Sequence[int] = ()) -> None:
        """`pids` are signalled only if they are the keeper's descendants."""
        self._send(messages.SignalChildren(_names(children), list(signals), groups, list(pids)))

    def strays(self) -> list[linux.Process]:
        """The keeper's descendants that neither we have started, nor a living child of ours."""
        started = [child.pid for child in self._children.values()]
        return tree.descendants(self.pid, spare=started) + tree.lost_orphans(self.pid, self._mark)

    def sweep(self, sweep: Sweep, spare: Iterable[Child] = (), await_groups: Iterable[Child] = ()) -> None:
        self._sweep, self._is_closing = sweep, sweep.scope == "all"
        if self.is_dead:
            self._sweep_ourselves()
        elif self._is_closing:  # the keeper takes the end of its socket as the order to kill what is left
            with contextlib.suppress(OSError):
                self._channel.socket.shutdown(socket.SHUT_WR)
        else:
            grace = 0.0 if sweep.scope == "hurry" else tree.HELPER_GRACE
            self._send(messages.SweepChildren(_names(spare), _names(await_groups), sweep.patience, grace))

    def kill(self) -> None:
        if not self.is_dead:
            self._warn("keeper", f"{_NO_ANSWER}, and was killed")
            os.kill(self.pid, signal.SIGKILL)
        self._sweep_ourselves()

    def _sweep_ourselves(self) -> None:
        if self._own_sweep:
            return
        if not linux.has_proc():
            for child in self._children.values():
                with contextlib.suppress(OSError):
                    os.killpg(child.pid or self.pid, signal.SIGKILL)
        own = [self.pid, *(child.pid for child in self._children.values())]
        self._own_sweep = tree.ProcessSweep(time.monotonic(), self._mark, spare=self._inherited, own=own)
        self._advance(self._own_sweep)

    def _advance(self, sweep: tree.ProcessSweep) -> None:
        self._reap_orphans()
        if sweep.advance(time.monotonic()):
            self._own_sweep = None
            self._answer_sweep(len(sweep.helpers), sweep.survivors)
        else:
            self._loop.call_later(tree.SWEEP_POLL, lambda: self._advance(sweep))

    def _answer_sweep(self, helpers: int, survivors: list[str]) -> None:
        if self._sweep:
            self._loop.post(events.Swept(self._sweep.number, helpers, survivors))
            self._sweep = None

    def _on_message(self, message: Message) -> None:
        match message:
            case messages.ChildStarted(name, pid):
                child = self._children[name]
                child.pid = pid
            case messages.ChildNotStarted(name, why):
                child = self._children.pop(name)
                child.failure = why
            case messages.ChildExited(name, code, at):
                child = self._children.pop(name)
                child.exit_code, child.exited_at = code, at
            case messages.ChildrenSwept(helpers, survivors) if not self._is_closing:
                self._answer_sweep(helpers, survivors)
                return
            case _:
                return
        if child.on_change:
            child.on_change(child)

    def _on_keeper_gone(self) -> None:
        if self.exit_code is None:
            self.exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        if not self._is_closing:
            self._loop.post(events.KeeperDied(self.exit_code))
        if self._is_closing and self.exit_code == 0:
            self._answer_sweep(0, [])
        elif self._sweep:
            self._sweep_ourselves()

    def _on_child_changed(self) -> None:
        self._next_look = 0.0
        self._reap_orphans()

    def _continue_if_stopped(self) -> None:
        """Continue a stopped keeper, but only after several looks: a scheduler may suspend it just before us."""
        if time.monotonic() >= self._next_look:
            process = None if self.is_dead else linux.describe(self.pid)
            self._looks_at_stopped = self._looks_at_stopped + 1 if process and process.state == "T" else 0
            self._next_look = time.monotonic() + _LOOK_EVERY if self._looks_at_stopped else math.inf
            if self._looks_at_stopped > _LOOKS_AT_STOPPED:
                os.kill(self.pid, signal.SIGCONT)
                self._warn("keeper", f"{_NO_ANSWER}: it had been stopped by a signal, and is now continued")
        self._loop.wake_at(self._next_look)

    def _reap_orphans(self) -> None:
        """Reap only if orphans fall to us. Otherwise our few children have their own waiters, whom this would rob."""
        if self.is_dead or os.getpid() == 1:
            for pid, code in tree.reap():
                if pid == self.pid:
                    self.exit_code = code
                    self._read()


def _names(children: Iterable[Child]) -> list[str]:
    return [child.name for child in children]
