"""The supervisor's end of the keeper, and its stand-in if the keeper dies."""

import contextlib
import math
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ..protocol.wire import SERVICE_FD, Channel, Message
from ..reaper import linux, tree
from ..reaper.services import own_command
from .loop import Loop

_LOOK_EVERY, _LOOKS_AT_STOPPED = 0.25, 6
_NO_ANSWER = "the keeper, the ranks' parent process, did not answer"


@dataclass(eq=False)
class Child:
    name: str
    on_change: Callable[["Child"], None] = lambda _: None
    pid: int = 0
    exit_code: int | None = None
    exited_at: float = 0.0
    failure: str = ""  # why it could not be started

    @property
    def is_over(self) -> bool:
        return self.exit_code is not None or bool(self.failure)


@dataclass
class Swept:
    helpers: int = 0
    survivors: list[str] = field(default_factory=list)


class KeeperLink:
    def __init__(
        self, loop: Loop, scratch: str, ignored_in_children: Sequence[int], warn: Callable[[str, str], None]
    ) -> None:
        self._warn = warn
        self._looks_at_stopped, self._next_look = 0, math.inf
        self.was_given_up = False
        self._loop, self._ignored = loop, list(ignored_in_children)
        self._children: dict[str, Child] = {}
        self._count = 0
        self._swept: Swept | None = None
        self.exit_code: int | None = None
        # What a shell started before it became us, `> >(tee log)` for one, is not ours to kill.
        self._inherited = [process.pid for process in linux.children(os.getpid())]
        linux.become_subreaper()
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.set_inheritable(True)
            command = [*own_command("ddplaunch.reaper.keeper", "-I", "-S"), str(theirs.fileno()), scratch]
            blocked = signal.valid_signals()  # until it has its handlers
            self.pid = os.posix_spawn(sys.executable, command, os.environ, setsigmask=blocked)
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
        child = Child(str(self._count), on_change or (lambda _: None), failure="the keeper died" * self.is_dead)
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
        request = {"argv": argv, "env": env, "targets": list(fds), "cpus": cpus, "ignore": self._ignored}
        self._send({"do": "spawn", "name": child.name, **request}, list(fds.values()))
        return child

    def spawn_service(
        self, argv: Sequence[str], env: Mapping[str, str], fd: int, on_change: Callable[[Child], None] | None = None
    ) -> Child:
        """A helper that has `fd` for its socket, and no input or output."""
        with open(os.devnull, "r+") as nothing:
            return self.spawn(argv, env, dict.fromkeys((0, 1, 2), nothing.fileno()) | {SERVICE_FD: fd}, on_change)

    def adopt(self, handshake: int, on_change: Callable[[Child], None] | None = None) -> Child:
        child = self._new_child(on_change)
        self._send({"do": "adopt", "name": child.name}, [handshake])
        return child

    def disown(self, children: Iterable[Child]) -> None:
        """Those that are still to be adopted will never run."""
        self._send({"do": "disown", "names": [child.name for child in children]})

    def signal(self, children: Iterable[Child], *signals: int, groups: bool = False, pids: Sequence[int] = ()) -> None:
        """`pids` are signalled only if they are the keeper's descendants."""
        names = [child.name for child in children]
        self._send({"do": "signal", "names": names, "signals": signals, "groups": groups, "pids": pids})

    def sweep(
        self,
        spare: Iterable[Child] = (),
        await_groups: Iterable[Child] = (),
        patience: float = 0.0,
        hurry: Callable[[], bool] = bool,
    ) -> Swept:
        """Return once nothing but the spared is left, or what is left cannot be killed."""
        request = {
            "do": "sweep",
            "spare": [child.name for child in spare],
            "await_groups": [c.name for c in await_groups],
        }
        self._swept = None
        self._send(request | {"patience": patience, "grace": tree.HELPER_GRACE})
        longest = tree.KILL_WAIT + 5
        self._loop.until(lambda: self._swept or self.is_dead or hurry(), patience + longest)
        if hurry() and not self._swept:
            self._send(request | {"patience": 0, "grace": 0})
            self._loop.until(lambda: self._swept or self.is_dead, longest)
        return self._swept or self._sweep_ourselves()

    def _sweep_ourselves(self) -> Swept:
        if not self.is_dead:  # frozen, then
            self.was_given_up = True
            self._warn("keeper", f"{_NO_ANSWER}, and was killed")
            os.kill(self.pid, signal.SIGKILL)
            self._loop.until(lambda: self.is_dead, 1)
        if not linux.has_proc():
            for child in self._children.values():
                with contextlib.suppress(OSError):
                    os.killpg(child.pid or self.pid, signal.SIGKILL)
        sweep = tree.Sweep(time.monotonic(), spare=self._inherited, own=[c.pid for c in self._children.values()])
        while not sweep.advance(time.monotonic()):
            self._loop.turn(time.monotonic() + 0.002)
            self._reap_orphans()
        return Swept(len(sweep.helpers), _names(sweep.left))

    def _on_message(self, message: Message) -> None:
        if message["event"] == "swept":
            self._swept = Swept(message["helpers"], _names([linux.Process(*fields) for fields in message["left"]]))
            return
        child = self._children[message["name"]]
        child.pid, child.failure = message.get("pid", child.pid), message.get("why", "")
        child.exit_code, child.exited_at = message.get("code"), message.get("at", 0.0)
        if child.is_over:
            del self._children[child.name]
        child.on_change(child)

    def _on_keeper_gone(self) -> None:
        if not self.is_dead:
            self.exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def _on_child_changed(self) -> None:
        self._next_look = 0.0
        self._reap_orphans()

    def _continue_if_stopped(self) -> None:
        """After several looks, since a scheduler that suspends the whole job gets to it a moment before us."""
        if time.monotonic() >= self._next_look:
            process = None if self.is_dead else linux.describe(self.pid)
            self._looks_at_stopped = self._looks_at_stopped + 1 if process and process.state == "T" else 0
            self._next_look = time.monotonic() + _LOOK_EVERY if self._looks_at_stopped else math.inf
            if self._looks_at_stopped > _LOOKS_AT_STOPPED:
                os.kill(self.pid, signal.SIGCONT)
                self._warn("keeper", f"{_NO_ANSWER}: it had been stopped by a signal, and is now continued")
        self._loop.wake_at(self._next_look)

    def _reap_orphans(self) -> None:
        """Only where they fall to us. Otherwise our few children have their own waiters, whom this would rob."""
        if self.is_dead or os.getpid() == 1:
            for pid, code in tree.reap():
                if pid == self.pid:
                    self.exit_code = code
                    self._read()

    def close(self) -> Swept:
        """The keeper takes the end of its socket as the order to kill what is left."""
        if not self.is_dead:
            with contextlib.suppress(OSError):
                self._channel.socket.shutdown(socket.SHUT_WR)
            self._loop.until(lambda: self.is_dead, tree.KILL_WAIT + 5)
        return Swept() if self.exit_code == 0 else self._sweep_ourselves()


def _names(processes: Sequence[linux.Process]) -> list[str]:
    return [f"pid {process.pid} ({process.name}, state {process.state})" for process in processes]
