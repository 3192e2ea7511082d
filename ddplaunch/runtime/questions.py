"""Answers `ps`, `top`, `stacks` and `stop`."""

import math
import signal
import threading
import time

from ..diagnose.places import doing
from ..diagnose.straggler import shares_ahead
from ..probe import pace
from ..protocol import counters
from ..protocol.control import RankStacks, RankStatus, Status
from ..protocol.observations import Stack
from ..protocol.wire import Channel
from . import spy
from .crew import Crew
from .node import Node
from .rank import Rank

_STACKS_WAIT = 2.0
_RATE_WINDOW = 10.0


class Questions:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.crew: Crew | None = None
        self.state, self.attempt = "starting", 0
        self._awaiting_stacks: list[tuple[Channel, float]] = []
        node.loop.after_each_turn(self._send_stacks)

    def answer(self, channel: Channel, question: str) -> None:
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
            self._add_wait_shares(status, ranks)
            channel.send({"status": status}, wait=False)

    def _status(self, rank: Rank, local_rank: int) -> RankStatus:
        view, now, gpus = rank.view, time.monotonic(), self._node.spec.devices.uuids
        status = RankStatus(view.rank, view.pid, rank.steps, doing=doing(view), phase=view.phase, quiet=view.quiet)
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
        ranks = self.crew.ranks if self.crew else []
        complete = not any(rank.probe and rank.probe.owes("stacks") for rank in ranks)
        for channel, deadline in list(self._awaiting_stacks):
            if complete or time.monotonic() >= deadline:
                self._awaiting_stacks.remove((channel, deadline))
                self._complete_and_send(channel, ranks)
            self._node.loop.wake_at(deadline)

    def _complete_and_send(self, channel: Channel, ranks: list[Rank]) -> None:
        answers = [_stacks_of(rank) for rank in ranks]
        silent = [(a, r.probe.pid) for a, r in zip(answers, ranks, strict=True) if r.probe and r.probe.owes("stacks")]

        def send() -> None:
            self._node.loop.call_soon(lambda: channel.send({"ranks": answers}, wait=False))

        def spy_and_send() -> None:
            deadline = time.monotonic() + spy.WAIT
            for answer, pid in silent:
                if time.monotonic() < deadline and (frames := spy.python_frames(pid)):
                    answer.stacks = [Stack("main", frames)]
            send()

        if silent and spy.find():
            threading.Thread(target=spy_and_send, daemon=True).start()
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
