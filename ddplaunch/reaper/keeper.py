"""The keeper: starts, signals and reaps the job's processes, and kills them all if the supervisor goes.

It has a session of its own and ignores what a terminal or scheduler sends, so that it is the last to leave.
"""

import contextlib
import fcntl
import os
import selectors
import signal
import socket
import sys
import time
from typing import NoReturn

from ..protocol import keeper as messages
from ..protocol.codec import Message
from ..protocol.wire import Channel, close_all
from . import linux, tree

_SHRUGGED_OFF = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class Keeper:
    """The job's processes, by name. It has one thread. Call `kill_everything` after `serve`, however that ends."""

    def __init__(self, channel: Channel, mark: str) -> None:
        self._channel, self._mark = channel, mark
        self._selector = selectors.DefaultSelector()
        self._selector.register(channel, selectors.EVENT_READ)
        self._names: dict[int, str] = {}  # children not yet reaped, so their pids are safe to signal
        self._leaders: dict[str, int] = {}  # pids, kept after a leader's death so that its group can be signalled
        self._adoptions: dict[socket.socket, str] = {}
        self._sweep: tree.ProcessSweep | None = None
        self._sweep_started = 0.0
        self._spared: list[str] = []
        self._wakeup, wakeup_end = socket.socketpair()
        wakeup_end.setblocking(False)
        signal.set_wakeup_fd(wakeup_end.detach(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._selector.register(self._wakeup, selectors.EVENT_READ)

    def serve(self) -> None:
        while not self._channel.closed:
            poll = min(0.05, max(tree.SWEEP_POLL, (time.monotonic() - self._sweep_started) / 10))
            for key, _ in self._selector.select(poll if self._sweep else None):
                if key.fileobj is self._wakeup:
                    self._wakeup.recv(4096)
                elif key.fileobj is self._channel:
                    for request in self._channel.receive():
                        self._obey(request)
                elif key.data in self._adoptions:
                    self._finish_adoption(key.data)
            self._reap()
            if self._sweep and self._sweep.advance(time.monotonic()) and (self._sweep.left or self._only_spared()):
                self._channel.send(messages.ChildrenSwept(len(self._sweep.helpers), self._sweep.survivors))
                self._sweep = None

    def _obey(self, request: Message) -> None:
        match request:
            case messages.SpawnChild():
                self._spawn(request)
            case messages.AdoptChild(name):
                handshake = socket.socket(fileno=request.fds[0])
                self._adoptions[handshake] = name
                self._selector.register(handshake, selectors.EVENT_READ, handshake)
            case messages.DisownChildren(names):
                self._disown(names)
            case messages.SignalChildren():
                self._signal(request)
            case messages.SweepChildren():
                self._begin_sweep(request)

    def kill_everything(self) -> None:
        self._kill_groups(list(self._names))
        sweep = tree.ProcessSweep(time.monotonic(), self._mark)
        while not sweep.advance(time.monotonic()):
            time.sleep(tree.SWEEP_POLL)
            self._reap()

    def _reap(self) -> None:
        for pid, code in tree.reap():
            if name := self._names.pop(pid, None):
                self._channel.send(messages.ChildExited(name, code, time.monotonic()))

    def _only_spared(self) -> bool:
        """Without /proc a sweep sees nothing, so our own children are killed and awaited by pid."""
        doomed = [pid for pid, name in self._names.items() if name not in self._spared]
        self._kill_groups(doomed)
        return not doomed

    def _kill_groups(self, leaders: list[int]) -> None:
        for pid in leaders:
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)

    def _started(self, name: str, pid: int) -> None:
        self._names[pid], self._leaders[name] = name, pid
        self._channel.send(messages.ChildStarted(name, pid))

    def _spawn(self, request: messages.SpawnChild) -> None:
        keeper = os.getpid()
        if self._mark:
            request.env[tree.MARK_VARIABLE] = self._mark
        # Signals are blocked across the fork: one that is meant for the child must not meet our handlers.
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
        try:
            pid = os.fork()
            if pid == 0:
                _become(request, keeper)
            self._started(request.name, pid)
        except OSError as error:
            self._channel.send(messages.ChildNotStarted(request.name, error.strerror or str(error)))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            close_all(request.fds)

    def _finish_adoption(self, handshake: socket.socket) -> None:
        """A fork of the template tells its pid once it is our child, and runs nothing until we answer."""
        name = self._adoptions[handshake]
        try:
            pid = int(handshake.recv(32))
            handshake.send(b"go")
        except (OSError, ValueError):
            self._channel.send(messages.ChildNotStarted(name, "the template did not fork it"))
        else:
            self._started(name, pid)
        self._drop_adoption(handshake)

    def _disown(self, names: list[str]) -> None:
        for handshake, name in list(self._adoptions.items()):
            if name in names:
                self._channel.send(messages.ChildNotStarted(name, "it was no longer wanted"))
                self._drop_adoption(handshake)

    def _drop_adoption(self, handshake: socket.socket) -> None:
        del self._adoptions[handshake]
        self._selector.unregister(handshake)
        handshake.close()

    def _signal(self, request: messages.SignalChildren) -> None:
        leaders = {self._leaders[name] for name in request.names if name in self._leaders}
        groups = leaders if request.groups else set()
        others = tree.descendants(os.getpid()) if groups or request.pids else []
        for signum in request.signals:
            for pid in leaders & self._names.keys():
                with contextlib.suppress(OSError):
                    os.kill(pid, signum)
            for process in others:
                if process.pid not in leaders and (process.group in groups or process.pid in request.pids):
                    linux.send_signal(process, signum)

    def _begin_sweep(self, request: messages.SweepChildren) -> None:
        for handshake in list(self._adoptions):
            self._drop_adoption(handshake)
        self._spared = request.spare
        self._sweep_started = time.monotonic()
        self._sweep = tree.ProcessSweep(
            self._sweep_started,
            self._mark,
            spare=[pid for pid, name in self._names.items() if name in self._spared],
            own=self._names,
            groups=[self._leaders.pop(name) for name in request.await_groups if name in self._leaders],
            patience=request.patience,
            grace=request.grace,
        )


def _become(request: messages.SpawnChild, keeper: int) -> NoReturn:
    try:
        os.setsid()
        linux.die_with_parent(keeper)
        if request.cpus:
            os.sched_setaffinity(0, request.cpus)
        for signum in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(signum, signal.SIG_DFL)
        for ignored in request.ignored_signals:
            signal.signal(ignored, signal.SIG_IGN)
        sources = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 10) for fd in request.fds]
        close_all(request.fds)
        for source, target in zip(sources, request.targets, strict=True):
            os.dup2(source, target)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        os.execvpe(request.argv[0], request.argv, request.env)
    except OSError as error:
        os.write(2, f"ddplaunch: cannot run {request.argv[0]!r}: {error.strerror}\n".encode())
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)
    finally:
        os._exit(126)


def main() -> None:
    os.setsid()  # conda's Pythons cannot ask posix_spawn for it
    for signum in _SHRUGGED_OFF:
        signal.signal(signum, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    linux.become_subreaper()
    linux.continue_when_parent_dies()
    linux.set_name("ddp-keeper")
    keeper = Keeper(Channel.from_fd(int(sys.argv[1])), tree.mark_for(sys.argv[2]))
    try:
        keeper.serve()
    finally:
        keeper.kill_everything()
        if os.path.isdir(sys.argv[2]):  # the supervisor was killed before it could remove its scratch folder
            import shutil

            shutil.rmtree(sys.argv[2], ignore_errors=True)
    os._exit(0)
