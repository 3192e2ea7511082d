"""The run's Unix socket. Probes call in on it, and so do `ps`, `top`, `stacks` and `stop`."""

import contextlib
import math
import os
import signal
import socket
import time
from dataclasses import dataclass, field

from ..observations import Stack
from ..process import linux
from ..rank import pulse
from ..verdict.places import doing
from ..wire import Channel, Message, close_all
from .crew import Crew
from .node import Node
from .rank import ProbeLink, Rank

_STACKS_WAIT = 2.0
_RATE_WINDOW = 10.0


@dataclass
class RankStatus:
    rank: int
    pid: int
    step: int = 0
    rate: float = 0.0
    losses: list[float | None] = field(default_factory=list)  # None where not finite
    doing: str = ""
    phase: str = ""
    quiet: float = 0.0
    wait_share: float | None = None
    gpu: str = ""


@dataclass
class Status:
    state: str
    attempt: int = 0
    ranks: list[RankStatus] = field(default_factory=list)


@dataclass
class RankStacks:
    rank: int
    stacks: list[Stack] = field(default_factory=list)
    note: str = ""  # why there are none


class Control:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.crew: Crew | None = None
        self.state, self.attempt = "starting", 0
        self._awaiting_stacks: list[tuple[Channel, float]] = []
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(node.socket_path)
        os.chmod(node.socket_path, 0o600)
        self._listener.listen(4096)
        self._listener.setblocking(False)
        node.loop.watch(self._listener.fileno(), self.accept)
        node.loop.after_each_turn(self._send_stacks)

    def accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._serve(self._listener.accept()[0])

    def _serve(self, connection: socket.socket) -> None:
        pid, uid = linux.peer(connection) or (0, os.geteuid())
        if uid != os.geteuid():
            connection.close()
            return
        channel, crew = Channel(connection), self.crew
        speaker: list[tuple[Rank, ProbeLink]] = []

        def on_message(message: Message) -> None:
            with self._node.shielded("reading a message"):
                handle(message)

        def handle(message: Message) -> None:
            if crew and speaker:
                crew.hear(*speaker[0], message)
            elif crew and message.get("event") == "hello":
                probe = ProbeLink(channel, message, pid or message["pid"], read)
                if rank := crew.welcome(probe, message):
                    speaker.append((rank, probe))
            else:
                close_all(message["fds"])
                self._answer(channel, str(message.get("ask")))

        read = self._node.loop.listen(
            channel, on_message, lambda: crew.probe_left(speaker[0][0]) if crew and speaker else None
        )
        read()

    def _answer(self, channel: Channel, question: str) -> None:
        ranks = self.crew.ranks if self.crew else []
        if question == "stop":
            self._node.interrupts.request_stop(signal.SIGTERM, "stopped by `ddplaunch stop`")
        if question == "stacks":
            for rank in ranks:
                if rank.probe:
                    rank.probe.ask("stacks")
            self._awaiting_stacks.append((channel, time.monotonic() + _STACKS_WAIT))
        elif question in ("status", "stop"):
            status = Status(self.state, self.attempt, [self._status(rank, local) for local, rank in enumerate(ranks)])
            channel.send({"status": status}, wait=False)

    def _status(self, rank: Rank, local_rank: int) -> RankStatus:
        view, now, gpus = rank.view, time.monotonic(), self._node.spec.devices.uuids
        status = RankStatus(view.rank, view.pid, rank.steps, doing=doing(view), phase=view.phase, quiet=view.quiet)
        # The last entry before the window, so that steps slower than the window still have a rate.
        since = [entry for entry in rank.history if entry[0] < now - _RATE_WINDOW][-1:] or list(rank.history)[:1]
        if since and now > since[0][0] and view.alive:
            status.rate = (rank.steps - since[0][1]) / (now - since[0][0])
        status.losses = [loss if math.isfinite(loss) else None for _, _, loss in rank.history if loss is not None]
        if rank.probe and view.alive and len(rank.history) > 6 and view.joined:
            status.wait_share = rank.probe.pulse.values[pulse.WAIT_SHARE]
        status.gpu = gpus[local_rank] if local_rank < len(gpus) else ""
        return status

    def _send_stacks(self) -> None:
        if not self._awaiting_stacks:
            return
        ranks = self.crew.ranks if self.crew else []
        complete = not any(rank.probe and rank.probe.owes("stacks") for rank in ranks)
        for channel, deadline in list(self._awaiting_stacks):
            if complete or time.monotonic() >= deadline:
                self._awaiting_stacks.remove((channel, deadline))
                channel.send({"ranks": [_stacks_of(rank) for rank in ranks]}, wait=False)
                self._node.loop.wake()
            self._node.loop.wake_at(deadline)


def _stacks_of(rank: Rank) -> RankStacks:
    number = rank.view.rank
    if not rank.view.alive:
        return RankStacks(number, note="has exited")
    if rank.probe is None or not rank.is_probed:
        return RankStacks(number, note="has no probe: it is starting, or is not a Python that we can see into")
    if rank.probe.owes("stacks"):
        return RankStacks(
            number, note="is stopped" if rank.view.stopped else "does not answer: native code holds the GIL"
        )
    return RankStacks(number, rank.stacks)
