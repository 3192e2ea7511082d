"""This node's ranks in one attempt: starts them, hears their probes and their exits, and signals them."""

import contextlib
import functools
import math
import os
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ..console.stream import Stream, Transcript
from ..job import ranks as rank_setup
from ..job.spec import STDERR, STDOUT, Placement
from ..probe.recorder import TESTED_VERSIONS
from ..protocol.observations import RankView
from ..protocol.wire import Message
from ..reaper import linux
from ..words import signal_name
from . import autopsy
from .keeper_link import Child
from .node import Node
from .probe_link import ProbeLink
from .rank import Rank
from .starter import settings_for
from .store_host import StoreHost
from .workers import Workers


@dataclass(eq=False)
class Seat:
    """A rank that we started."""

    local_rank: int
    rank: Rank
    streams: list[Stream] = field(default_factory=list)
    child: Child = field(default_factory=lambda: Child("", failure="not started"))
    is_shown: bool = True


class Crew:
    def __init__(self, node: Node, placement: Placement, listener: socket.socket | None) -> None:
        self._node, self._placement = node, placement
        first = placement.first_rank(placement.node_rank)
        host = placement.members[placement.node_rank].host
        self.seats = [
            Seat(local, Rank(RankView(first + local, host), Transcript())) for local in range(node.spec.nproc)
        ]
        self.workers = Workers(may_be_judged=placement.world_size == 1)
        self.has_news = False
        self.is_frozen = False
        self._start_failure = ""
        self.take_in_probes: Callable[[], None] = lambda: None
        self._probes: list[ProbeLink] = []
        self._store = StoreHost(node, listener, lambda: any(rank.view.joined for rank in self.all_ranks))
        self._oom_kills = linux.oom_kills()

    @property
    def start_failure(self) -> str:
        return self._start_failure or self._store.failure

    def freeze(self) -> None:
        """The verdict is final, and what happens from now on is our own doing."""
        self.is_frozen = True
        self._store.retire()
        self._node.keeper.disown(seat.child for seat in self.seats)  # a signal would not reach them

    @property
    def ranks(self) -> list[Rank]:
        """Those to judge: the script's own workers while it has them, in a job of one rank."""
        return self.workers.in_place_of(self.seats[0].rank.view) or [seat.rank for seat in self.seats]

    @property
    def all_ranks(self) -> list[Rank]:
        return [*(seat.rank for seat in self.seats), *self.workers.candidates]

    def observe(self, now: float) -> None:
        """A rank and its workers are one family: when those not being judged take a step, that is progress too."""
        judged = self.ranks
        others = [rank for rank in (*self.all_ranks, *self.workers.unjudged) if rank not in judged and rank.is_probed]
        at_work = {id(rank.transcript) for rank in others if rank.read_counters(now)}
        for rank in judged:
            if id(rank.transcript) in at_work:
                rank.clock.pause(math.inf, now)
            rank.observe(now)
        if judged[0].is_worker:  # their parent only waits for them
            self.seats[0].rank.clock.pause(math.inf, now)
        for seat in self.seats:
            if seat.rank.transcript.is_prompting and not seat.is_shown:
                text = f"rank {seat.rank.view.rank} waits at a prompt that the flags hid; its answers will be shown"
                self._node.warn(text, text)

    def views(self) -> list[RankView]:
        self.workers.settle(self.seats[0].rank.view, self._oom_kills)
        for rank in self.all_ranks:
            if rank.view.ending or not rank.view.alive:
                rank.read_last_output()
        return [rank.view for rank in self.ranks]

    def start(self) -> None:
        node, attempt = self._node, self._placement.attempt
        self._store.start_when_called()
        try:
            for seat in self.seats:
                rank = seat.rank.view.rank
                with contextlib.suppress(OSError):
                    os.makedirs(node.layout.rank_folder(attempt, seat.local_rank), exist_ok=True)
                routes = [
                    node.layout.route(stream, attempt, seat.local_rank, rank, node.host) for stream in (STDOUT, STDERR)
                ]
                seat.is_shown = routes[0].shown
                kept = node.record.open_log(attempt, rank, node.spec.nproc) if node.record else None
                seat.streams = node.relay.open_rank(
                    routes, rank, self._placement.world_size, seat.rank.transcript, kept
                )
                self._launch(seat)
                if seat.local_rank == 0 and (node.starter.has_torch or node.spec.probe != "full"):  # no word will come
                    self._store.start()
        except OSError as error:
            self._start_failure = error.strerror or str(error)

    def _launch(self, seat: Seat, *, cold: bool = False) -> None:
        node, spec, placement = self._node, self._node.spec, self._placement
        variables = rank_setup.rank_variables(spec, placement, seat.local_rank)
        variables["TORCHELASTIC_ERROR_FILE"] = node.layout.error_file(placement.attempt, seat.local_rank)
        if spec.nccl_logs:
            variables["NCCL_DEBUG_FILE"] = node.layout.nccl_log(placement.attempt, seat.local_rank)
        settings = settings_for(spec, "rank")
        settings.socket, settings.attempt, settings.rank = node.socket_path, placement.attempt, seat.rank.view.rank
        settings.program = spec.program.target if spec.program.kind == "executable" else ""
        settings.device = int(variables["LOCAL_RANK"]) if spec.devices.set_device else None
        settings.store_port = placement.master_port
        settings.store_host = placement.master_addr if self._store.is_serving else ""
        is_fork = node.starter.is_warm and not cold
        on_change = functools.partial(self._on_change, seat, is_fork)
        seat.child = node.starter.start_rank(seat.local_rank, variables, settings, seat.streams, on_change, cold=cold)

    def _on_change(self, seat: Seat, is_fork: bool, child: Child) -> None:
        view, self.has_news = seat.rank.view, True
        if child.failure and is_fork and not self.is_frozen:
            self._launch(seat, cold=True)
            return
        if child.failure:
            self._start_failure = self._start_failure or ("" if self.is_frozen else child.failure)
            return
        for stream in seat.streams:
            stream.close_rank_end()
        if child.exit_code is None:
            view.pid = child.pid
            self._node.log_event("rank_started", rank=view.rank, pid=child.pid)
            for stream, text in zip(seat.streams, self._node.starter.import_output, strict=True):
                if is_fork and text:  # what its imports would have printed
                    stream.feed(text, time.monotonic())
            return
        self.take_in_probes()
        for probe in list(self._probes):
            if probe is seat.rank.probe or self.workers.candidates:
                probe.read()
        self._node.relay.drain(seat.streams)
        self._node.log_event("rank_exited", rank=view.rank, exit_code=child.exit_code)
        seat.rank.read_counters(time.monotonic())
        view.exit_code, view.tail, view.paused = child.exit_code, seat.rank.transcript.tail, False
        view.quiet = 0.0
        was_raised = view.raised or bool(view.ending and view.ending.how == "raised" and child.exit_code == 1)
        view.raised = was_raised and child.exit_code != 0
        view.order[1] = view.order[1] or child.exited_at
        if child.exit_code and not self.is_frozen:
            error_file = self._node.layout.error_file(self._placement.attempt, seat.local_rank)
            autopsy.examine_death(seat.rank, error_file, self._oom_kills)

    def welcome(self, probe: ProbeLink, hello: Message) -> Rank | None:
        """The rank that a new probe speaks for."""
        self._probes.append(probe)
        seat = next((seat for seat in self.seats if seat.rank.view.rank == hello["rank"]), None)
        if seat is None or hello["attempt"] != self._placement.attempt:
            return None
        rank, index = seat.rank, hello["worker"]
        if index is not None:
            rank = Rank(RankView(index, self._node.host, probe.pid), seat.rank.transcript, is_worker=True)
            self.workers.add(rank)
        rank.attach(probe)
        rank.view.is_hooked = self._node.spec.probe == "full"
        self._close_spent_probes()
        return rank

    def _close_spent_probes(self) -> None:
        current = [rank.probe for rank in self.all_ranks]
        for probe in [probe for probe in self._probes if probe.channel.closed and probe not in current]:
            self._probes.remove(probe)
            probe.close()

    def hear(self, rank: Rank, probe: ProbeLink, message: Message) -> None:
        event, node = message["event"], self._node
        if event == "importing_torch":
            self._store.start()
        elif event == "torch" and not message["is_tested"]:
            text = (
                f"torch {message['version']} is outside the versions that ddplaunch is tested with, {TESTED_VERSIONS}"
            )
            node.warn("torch", f"{text}. A hook that does not fit it is left out, with a warning")
        elif event == "set_too_late":
            text = f"the script sets {message['name']} after the warm start has imported torch._dynamo, which reads it"
            node.warn(f"late {message['name']}", f"{text}; for it to take effect, pass --start cold")
        elif event == "degraded":
            node.warn(
                f"degraded {message['what'][:40]}", f"part of the probe is off, and the job goes on: {message['what']}"
            )
        elif event == "nan_metric":
            text = f"rank {rank.view.rank} reported NaN for {message['name']!r} in step {message['step']}"
            node.warn(f"metric {message['name']}", text)
        elif event == "nan_statistics":
            text = f"the NaN in step {message['step']} left rank {rank.view.rank}'s batch-norm statistics NaN"
            node.warn("statistics", f"{text}; training goes on, but evaluation will give NaN. Try --on-nan skip")
        elif event == "captured_update":
            node.warn(event, "--on-nan skip cannot drop an update that is replayed from a CUDA graph")
        elif event == "joining" and rank.is_worker and self._placement.world_size > 1 and message["world"] > 1:
            node.warn(
                "nested",
                f"each rank is spawning a job of its own, {message['world']} workers each. The script starts its "
                f"workers itself, so run it as:  ddplaunch --nproc 1 {node.spec.program.target}",
            )
        if self.is_frozen and (
            event == "ending" or (event == "evidence" and (rank.view.evidence or rank.view.stopped))
        ):
            probe.unanswered.discard(event)
            return
        rank.take(message, probe)
        if event == "ending":
            node.relay.drain(
                [stream for seat in self.seats if seat.rank.transcript is rank.transcript for stream in seat.streams]
            )
        self.has_news |= event in ("ending", "nan", "evidence")

    def probe_left(self, rank: Rank) -> None:
        if rank.is_worker:
            rank.view.order[1] = rank.view.order[1] or time.monotonic()
            self.has_news = True

    def signal(self, seats: list[Seat], signum: int) -> None:
        """To the ranks alone, so that their loader workers and loggers can help them finish."""
        pids = [worker.view.pid for worker in self.workers.living] if seats else []
        groups = self._node.spec.program.kind == "executable"
        self._node.keeper.signal([seat.child for seat in seats], signum, signal.SIGCONT, groups=groups, pids=pids)

    def pass_on(self, signum: int) -> None:
        """Only to processes that handle it: to any other, SIGUSR1 and SIGUSR2 are fatal."""
        pids = {
            pid for rank in self.all_ranks if rank.view.alive and rank.view.pid for pid in _listener_of(rank, signum)
        }
        self._node.keeper.signal([], signum, pids=sorted(pids))
        if not pids:
            self._node.warn(
                f"unhandled {signum}", f"no rank has a handler for {signal_name(signum)}, so none was sent it"
            )

    def suspend(self, suspended: bool) -> None:
        signum = signal.SIGSTOP if suspended else signal.SIGCONT
        self._node.keeper.signal([seat.child for seat in self.seats], signum, groups=True)

    def close(self) -> None:
        for seat in self.seats:
            self._node.relay.drain(seat.streams)
            for stream in seat.streams:
                self._node.relay.close(stream)
        for probe in self._probes:
            self._node.loop.drop(probe.channel)
            probe.close()
        self._probes = []


def _listener_of(rank: Rank, signum: int) -> list[int]:
    """The rank itself, or else the Python that its wrapper script started."""
    candidates = [rank.view.pid, *([rank.probe.pid] if rank.probe and rank.is_probed else [])]
    return [pid for pid in candidates if linux.catches(pid, signum)][:1]
