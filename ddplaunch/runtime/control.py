"""The run's socket, which answers `ps`, `top`, `stacks` and `stop`."""

import functools
import math
import socket
import time
from collections.abc import Callable, Sequence

from ..core.events import StopAsked
from ..core.job import Job, Phase
from ..diagnose.places import activity_of
from ..diagnose.straggler import shares_ahead
from ..probe import pace
from ..protocol import counters
from ..protocol.codec import Message
from ..protocol.control import Answer, RankStacks, RankStatus, Request, Status
from ..protocol.frames import Stack
from ..protocol.wire import Channel, close_all
from ..render.wording import doing
from . import spy
from .loop import Loop
from .output import Output
from .rank import Rank
from .sockets import Listener

_STACKS_WAIT = 2.0
_RATE_WINDOW = 10.0


def _state_of(job: Job) -> str:
    match job.phase:
        case Phase.NEW | Phase.GATHERING | Phase.STARTING:
            return "gathering" if job.rules.has_agent and not job.round.placement else "starting"
        case Phase.RUNNING | Phase.DIAGNOSING:
            return "running"
    return "restarting" if job.phase is Phase.BACKING_OFF else "stopping"


class Control:
    def __init__(
        self, path: str, loop: Loop, output: Output, job: Job, ranks: Callable[[], list[Rank]], gpus: Sequence[str]
    ) -> None:
        self._loop, self._output, self._job, self._ranks, self._gpus = loop, output, job, ranks, gpus
        self._awaiting_stacks: list[tuple[Channel, float]] = []
        Listener(loop, path, self._serve)
        loop.after_each_turn(self._send_stacks)

    def _serve(self, connection: socket.socket, pid: int) -> None:
        channel = Channel(connection, untagged=Request)
        self._loop.listen(channel, functools.partial(self._on_message, channel), lambda: None)

    def _on_message(self, channel: Channel, message: Message) -> None:
        close_all(message.fds)
        if isinstance(message, Request):
            with self._output.shielded("reading a message"):
                self._answer(channel, message)

    def _answer(self, channel: Channel, request: Request) -> None:
        job, ranks = self._job, self._ranks()
        if request.ask == "stop":
            self._loop.post(StopAsked("stop_command"))
        if request.ask == "stacks":
            for rank in ranks:
                if rank.probe:
                    rank.probe.ask("stacks")
            self._awaiting_stacks.append((channel, time.monotonic() + _STACKS_WAIT))
        elif request.ask in ("status", "stop"):
            attempt = job.attempt.number if job.attempt else job.past[-1].number if job.past else 0
            status = Status(_state_of(job), attempt, [self._status(rank, local) for local, rank in enumerate(ranks)])
            self._add_wait_shares(status, ranks)
            channel.send(Answer(status), wait=False)

    def _status(self, rank: Rank, local_rank: int) -> RankStatus:
        view, now, gpus = rank.view, time.monotonic(), self._gpus
        status = RankStatus(view.rank, view.pid, rank.steps, phase=view.phase, quiet=view.quiet)
        status.activity, status.updates = activity_of(view), view.updates
        status.doing = doing(status.activity)
        # The last entry before the window, so that steps slower than the window still have a rate.
        since = [entry for entry in rank.history if entry[0] < now - _RATE_WINDOW][-1:] or list(rank.history)[:1]
        if since and now > since[0][0] and view.alive:
            status.rate = (rank.steps - since[0][1]) / (now - since[0][0])
        status.losses = [loss if math.isfinite(loss) else None for _, _, loss in rank.history if loss is not None]
        status.gpu = gpus[local_rank] if local_rank < len(gpus) else ""
        return status

    def _add_wait_shares(self, status: Status, ranks: list[Rank]) -> None:
        training = [rank for rank in ranks if rank.view.alive and rank.view.joined and len(rank.history) > 6]
        pages = {rank.view.rank: rank.probe.page for rank in training if rank.probe}
        if any(page.values[counters.ON_GPU] for page in pages.values()):
            shares = shares_ahead({rank: pace.samples(page) for rank, page in pages.items()})
        else:
            shares = {rank: page.values[counters.WAIT_SHARE] for rank, page in pages.items()}
        for row in status.ranks:
            row.wait_share = shares.get(row.rank)

    def _send_stacks(self) -> None:
        if not self._awaiting_stacks:
            return
        ranks = self._ranks()
        complete = not any(rank.probe and rank.probe.owes("stacks") for rank in ranks)
        for channel, deadline in list(self._awaiting_stacks):
            if complete or time.monotonic() >= deadline:
                self._awaiting_stacks.remove((channel, deadline))
                self._complete_and_send(channel, ranks)
            self._loop.wake_at(deadline)

    def _complete_and_send(self, channel: Channel, ranks: list[Rank]) -> None:
        answers = [_stacks_of(rank) for rank in ranks]
        silent = [(a, r.probe.pid) for a, r in zip(answers, ranks, strict=True) if r.probe and r.probe.owes("stacks")]

        def send(_: object = None) -> None:
            channel.send(Answer(ranks=answers), wait=False)

        def spy_on_silent() -> None:
            deadline = time.monotonic() + spy.WAIT
            for answer, pid in silent:
                if time.monotonic() < deadline and (frames := spy.python_frames(pid)):
                    answer.stacks = [Stack("main", frames)]

        if silent and spy.find():
            self._loop.in_thread(spy_on_silent, send)
            return
        for answer, _ in silent:
            answer.note += "; install ddplaunch's py-spy extra to see where"
        send()


def _stacks_of(rank: Rank) -> RankStacks:
    number = rank.view.rank
    if not rank.view.alive:
        return RankStacks(number, note="has exited")
    if rank.probe is None or not rank.is_probed:
        return RankStacks(number, note="has no probe: it is starting, or is not a Python that we can see into")
    if rank.probe.owes("stacks"):
        why = "is stopped" if rank.view.stopped else "does not answer: native code holds the GIL"
        return RankStacks(number, note=why)
    return RankStacks(number, rank.stacks)
