"""This node's ranks in one attempt: starts them, hears their probes and their exits, and signals them."""

import contextlib
import functools
import math
import os
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace

from ...checkpoints.aftermath import Aftermath
from ...checkpoints.records import FileNews, Saved
from ...console.stream import Stream, Transcript
from ...core import events
from ...core.round import summary_of
from ...job import ranks as rank_setup
from ...job.spec import JobSpec
from ...protocol import facts
from ...protocol import probe as messages
from ...protocol.cluster import SUSPECT_AFTER, EvidenceRequest, NodeView, Placement
from ...protocol.codec import Message
from ...protocol.observations import Observation, RankSummary, RankView
from ...protocol.verdicts import STALL, Policy
from ...protocol.wire import Channel
from ...reaper import linux
from ...words import signal_name
from .. import checkpoints
from ..loop import Loop
from ..reporting.output import Output
from ..sockets import Listener
from . import autopsy, unwatched
from .debug_turns import DebugTurns
from .evidence import EvidenceCollection
from .keeper_client import Child, KeeperClient
from .memory_watch import MemoryWatch
from .probe_client import ProbeClient
from .rank import Rank
from .starter import Starter, settings_for
from .store_host import StoreHost
from .workers import Workers

_NO_SUMMARY = {field.name: vars(RankSummary(0))[field.name] for field in fields(RankSummary) if field.name != "rank"}


@dataclass(eq=False)
class StartedRank:
    """A rank that we start, as opposed to a script's own worker."""

    local_rank: int
    rank: Rank
    streams: list[Stream] = field(default_factory=list)
    child: Child = field(default_factory=lambda: Child("", failure="not started"))
    is_shown: bool = True
    is_fork: bool = False


class LocalRanks:
    """One attempt's ranks. The loop's thread calls `start`, then `freeze` before a stop, and at last `close`."""

    def __init__(
        self,
        spec: JobSpec,
        placement: Placement,
        loop: Loop,
        keeper: KeeperClient,
        starter: Starter,
        output: Output,
        scratch: str,
        store_socket: socket.socket | None,
        saved_paths: deque[str],
        aftermath: Aftermath,
    ) -> None:
        self._saved_paths, self._aftermath = saved_paths, aftermath
        self._turns = DebugTurns(loop, output)
        self._spec, self._placement, self.attempt = spec, placement, placement.attempt
        self._loop, self._keeper, self._starter, self._output = loop, keeper, starter, output
        host = placement.members[placement.node_rank].host
        self.started = [
            StartedRank(local, Rank(RankView(rank, host), Transcript()))
            for local, rank in enumerate(placement.ranks_of(placement.node_rank))
        ]
        policy = spec.passed_to(Policy)
        self._launcher_searches = [
            unwatched.LauncherSearch(started.rank, output.layout.error_file(self.attempt, started.local_rank), policy)
            for started in self.started
        ]
        self.workers = Workers(may_be_judged=placement.world_size == 1)
        self.judged: list[Rank] = []  # the ranks that were being judged at the freeze
        self._probes: list[ProbeClient] = []
        self._yet_to_speak: set[Callable[[], None]] = set()  # reads from a caller whose first message has not come
        self._listener = Listener(loop, os.path.join(scratch, "probes"), self._serve)
        self._store = StoreHost(loop, starter, store_socket, self._on_store_death)
        self._oom_kills, self._memory = linux.oom_kills(), MemoryWatch(loop, output, self._keep)
        self._collection: EvidenceCollection | None = None
        self._answered = 0
        self._details: list[RankView] = []  # the details that the core was last told
        self._looked_at = time.monotonic()
        self._has_news = self._is_frozen = self._was_suspended = False

    @property
    def ranks(self) -> list[Rank]:
        """The ranks to judge. In a job of one rank, these are the script's own workers while it has them."""
        return self.workers.in_place_of(self.started[0].rank.view) or [own.rank for own in self.started]

    @property
    def all_ranks(self) -> list[Rank]:
        return [*(started.rank for started in self.started), *self.workers.candidates]

    @property
    def children(self) -> list[Child]:
        return [started.child for started in self.started]

    # ---- Starting

    def inherit_from(self, earlier: "LocalRanks") -> None:
        """Take over what the checks want to know of the attempt before."""
        for own, other in zip(self.started, earlier.started, strict=True):
            for observation in other.rank.view.observations:
                if carried := observation.for_next_attempt(own.rank.view.observations):
                    own.rank.view.keep(carried)

    def start(self) -> None:
        self._store.start_when_called()
        for own in self.started:
            try:
                self._open_streams(own)
            except OSError as error:
                self._loop.post(events.RankNotStarted(self.attempt, own.local_rank, error.strerror or str(error)))
                continue
            self.launch(own.local_rank)
            if own.local_rank == 0 and (self._starter.has_torch or self._spec.probe != "full"):  # no word will come
                with contextlib.suppress(OSError):  # then the next rank fails too, and says why
                    self._store.start()

    def _open_streams(self, started: StartedRank) -> None:
        output, attempt, rank = self._output, self.attempt, started.rank.view.rank
        with contextlib.suppress(OSError):
            os.makedirs(output.layout.rank_folder(attempt, started.local_rank), exist_ok=True)
        routes = output.routes(attempt, started.local_rank, rank)
        kept = output.record.open_log(attempt, rank, self._spec.nproc) if output.record else None
        started.is_shown = routes[0].shown
        started.streams = output.relay.open_rank(
            routes, rank, self._placement.world_size, started.rank.transcript, kept
        )

    def launch(self, local_rank: int, *, cold: bool = False) -> None:
        spec, placement, layout, started = self._spec, self._placement, self._output.layout, self.started[local_rank]
        variables = rank_setup.rank_variables(spec, placement, local_rank)
        variables["TORCHELASTIC_ERROR_FILE"] = layout.error_file(self.attempt, local_rank)
        if spec.nccl_logs:
            variables["NCCL_DEBUG_FILE"] = layout.nccl_log(self.attempt, local_rank)
        variables = {key: value for key, value in variables.items() if spec.environment.get(key, value) is not None}
        settings = settings_for(spec, "rank")
        settings.socket, settings.attempt, settings.rank = self._listener.path, self.attempt, started.rank.view.rank
        settings.program = spec.program.target if spec.program.kind == "executable" else ""
        settings.device = int(variables["LOCAL_RANK"]) if spec.devices.set_device else None
        settings.debugpy_port = spec.debugpy[1] if spec.debugpy and spec.debugpy[0] == settings.rank else 0
        settings.store_port = placement.master_port
        settings.store_host = placement.master_addr if self._store.is_serving else ""
        on_change = functools.partial(self._on_change, started, self._starter.is_warm and not cold)
        try:
            started.child = self._starter.start_rank(
                local_rank, variables, settings, started.streams, on_change, cold=cold
            )
        except OSError as error:
            self._loop.post(events.RankNotStarted(self.attempt, local_rank, error.strerror or str(error)))

    def _on_change(self, started: StartedRank, is_fork: bool, child: Child) -> None:
        if child.failure:
            self._loop.post(events.RankNotStarted(self.attempt, started.local_rank, child.failure, is_fork))
            return
        if child.exit_code is None:
            self._on_start(started, is_fork)
        else:
            self._on_exit(started, child.exit_code)
        self._have_news()

    def _on_start(self, started: StartedRank, is_fork: bool) -> None:
        view = started.rank.view
        view.pid, started.is_fork = started.child.pid, is_fork
        self._output.log_event("rank_started", rank=view.rank, pid=view.pid)
        for stream, text in zip(started.streams, self._starter.import_output, strict=True):
            stream.close_rank_end()
            if is_fork and text:  # what its imports would have printed
                stream.feed(text, time.monotonic())
        self._loop.post(events.RankStarted(self.attempt, started.local_rank))

    def _on_exit(self, started: StartedRank, code: int) -> None:
        rank, output = started.rank, self._output
        self._welcome_callers()  # its last words may be waiting yet
        for probe in list(self._probes):
            if probe is rank.probe or self.workers.candidates:
                probe.read()
        output.relay.drain(started.streams)
        output.log_event("rank_exited", rank=rank.view.rank, exit_code=code)
        rank.note_exit(code, started.child.exited_at)
        if code and not self._is_frozen:
            with output.shielded("examining a rank's death"):
                error_file = output.layout.error_file(self.attempt, started.local_rank)
                autopsy.examine_death(rank, error_file, self._oom_kills)
        self._loop.post(events.RankExited(self.attempt, started.local_rank))

    def _on_store_death(self, process: Child) -> None:
        if self._store.keeps_dying:
            self._loop.post(events.StartFailed(self.attempt, facts.StoreKeepsDying()))
        elif process.exit_code is not None and any(rank.view.joined for rank in self.all_ranks):
            self._output.warn("store", "the process that serves torch's store died; ranks that still need it will fail")

    # ---- Probes

    def _serve(self, connection: socket.socket, pid: int) -> None:
        channel = Channel(connection)
        speaker: tuple[StartedRank, Rank, ProbeClient] | None = None

        def on_message(message: Message) -> None:
            nonlocal speaker
            self._yet_to_speak.discard(read)
            with self._output.shielded("reading a message"):
                if speaker:
                    self._hear(*speaker, message)
                elif isinstance(message, messages.Hello):
                    speaker = self._welcome(ProbeClient(channel, message, pid or message.pid, read), message)
                elif isinstance(message, messages.ProbeFailed) and (started := self._sender_of(message)):
                    self._keep(messages.Unwatched("failed", message.error), started.rank)

        def on_close() -> None:
            if speaker and speaker[1].view.is_held:
                self._turns.gone(speaker[1])
            if speaker and speaker[1].is_worker:
                speaker[1].view.ended_at = speaker[1].view.ended_at or time.monotonic()
                self._have_news()
            if self._collection:
                self._collection.check()

        read = self._loop.listen(channel, on_message, on_close)
        self._yet_to_speak.add(read)
        read()

    def _welcome_callers(self) -> None:
        self._listener.accept()
        for read in self._yet_to_speak.copy():
            read()

    def _sender_of(self, message: messages.Hello | messages.ProbeFailed) -> StartedRank | None:
        found = (started for started in self.started if started.rank.view.rank == message.rank)
        return next(found, None) if message.attempt == self.attempt else None

    def _welcome(self, probe: ProbeClient, hello: messages.Hello) -> tuple[StartedRank, Rank, ProbeClient] | None:
        self._probes.append(probe)
        if (started := self._sender_of(hello)) is None:
            return None
        rank = started.rank
        if hello.worker is not None:
            rank = Rank(RankView(hello.worker, self._output.host, probe.pid), rank.transcript, is_worker=True)
            self.workers.add(rank)
        rank.attach(probe)
        rank.view.is_hooked = self._spec.probe == "full"
        current = [known.probe for known in self.all_ranks]
        for spent in [old for old in self._probes if old.channel.closed and old not in current]:
            self._probes.remove(spent)
            spent.close()
        return started, rank, probe

    def _hear(self, started: StartedRank, rank: Rank, probe: ProbeClient, message: Message) -> None:
        match message:
            case Observation():
                self._keep(message, started.rank, rank)
            case messages.ImportingTorch():
                self._store.start()
            case messages.Joining(world) if rank.is_worker and world > 1 and self._placement.world_size > 1:
                self._keep(messages.NestedJob(world, self._spec.program.target), started.rank)
            case messages.Saving(path) if path and path not in self._saved_paths:
                self._saved_paths.append(path)
            case FileNews():
                self._aftermath.hear(message)
            case messages.DebuggerWanted():
                self._output.relay.drain(started.streams)
                self._turns.wanted(rank, message)
            case messages.DebuggerLeft():
                self._turns.left(rank, message)
                self._have_news()
            case messages.ProbeAnswer(topic):
                probe.unanswered.discard(topic)
                if self._collection:
                    self._loop.call_soon(self._collection.check)
                is_evidence = isinstance(message, messages.EvidenceAnswer)
                if is_evidence and self._is_frozen and (rank.view.evidence or rank.view.stopped):
                    return
            case messages.ScriptEnded():
                if self._is_frozen:
                    return
                self._output.relay.drain(started.streams)
        rank.take(message, probe)
        if isinstance(message, messages.Joining | messages.ImportingTorch | messages.NanSeen | Saved):
            self._brief_ranks()
        if isinstance(message, messages.ScriptEnded | messages.NanSeen | messages.EvidenceAnswer):
            self._have_news()

    def _brief_ranks(self) -> None:
        checkpoints.brief(self.all_ranks, self.workers.unjudged, is_stopping=self._is_frozen)

    def _keep(self, observation: Observation, *ranks: Rank) -> None:
        """Give the observation to each rank. A worker's goes to its parent too, since either may be judged."""
        for rank in ranks:
            rank.view.keep(observation)
        self._have_news()

    # ---- Watching

    def look(self) -> None:
        now = time.monotonic()
        elapsed, self._looked_at = now - self._looked_at, now
        if not self._is_frozen:
            with self._output.shielded("watching the ranks"):
                self._observe(elapsed, now)
                self._brief_ranks()
                self._memory.look_if_due(self.ranks, now)
                if self._spec.max_steps:
                    for probe in self._probes.copy():
                        probe.read()  # what a rank has sent before its last update was counted
        self._have_news()

    def _observe(self, elapsed: float, now: float) -> None:
        judged, is_blocked = self.ranks, self._output.relay.is_blocked
        was_running = elapsed <= SUSPECT_AFTER and not self._was_suspended
        self._was_suspended = False
        if is_blocked or not was_running or any(rank.view.paused for rank in judged):
            for rank in self.all_ranks:
                rank.clock.pause(elapsed, now)
        # A rank and its workers are one family: when those not being judged take a step, that is progress too.
        others = [rank for rank in (*self.all_ranks, *self.workers.unjudged) if rank not in judged and rank.is_probed]
        at_work = {id(rank.transcript) for rank in others if rank.read_counters(now)}
        for rank in judged:
            if id(rank.transcript) in at_work:
                rank.clock.pause(math.inf, now)
            rank.observe(now)
            rank.view.paused |= (is_blocked or rank.view.is_held) and rank.view.alive
        if judged[0].is_worker:  # their parent only waits for them
            self.started[0].rank.clock.pause(math.inf, now)
        for started in self.started:
            if self._spec.probe != "off":
                self._note_if_unwatched(started, now)
            if started.rank.transcript.is_prompting and not (started.is_shown or started.rank.view.is_held):
                text = f"rank {started.rank.view.rank} waits at a prompt that the flags hid; its answers will be shown"
                self._output.warn(text, text)

    def _note_if_unwatched(self, started: StartedRank, now: float) -> None:
        spec, rank = self._spec, started.rank
        if self._launcher_searches[started.local_rank].finds_one(now):
            self._keep(unwatched.as_launcher(spec, started.local_rank), rank)
        if reason := unwatched.missing_probe(
            rank, self._probes, self._welcome_callers, is_fork=started.is_fork, hang_timeout=spec.hang_timeout
        ):
            self._keep(reason, rank)

    def collect_evidence(self, request: EvidenceRequest) -> None:
        self._collection = EvidenceCollection(self._loop, request, self.ranks, self._have_answered)

    def _have_answered(self, number: int) -> None:
        self._answered = max(self._answered, number)
        self._have_news()

    def _have_news(self) -> None:
        """All that one turn of the loop brings makes one event."""
        if not self._has_news:
            self._has_news = True
            self._loop.call_soon(self._tell)

    def _tell(self) -> None:
        self._has_news = False
        with self._output.shielded("watching the ranks"):
            self.workers.settle(self.started[0].rank.view, self._oom_kills)
            for rank in self.all_ranks:
                rank.read_last_output()
        views = [rank.view for rank in self.ranks]
        is_of_note = self._answered or any(map(_is_of_note, views))
        details = [replace(view, **_NO_SUMMARY) for view in views] if is_of_note else []
        news = NodeView(list(map(summary_of, views)), None if details == self._details else details, self._answered)
        self._details = details
        self._loop.post(events.Observed(self.attempt, news))

    # ---- Stopping

    def freeze(self) -> None:
        self._is_frozen, self.judged = True, self.ranks
        self._brief_ranks()
        self._output.relay.never_block = True
        self._turns.end()
        self._store.retire()
        self._keeper.disown(self.children)  # a signal would not reach them

    def signal(self, local_ranks: list[int], signum: int) -> None:
        """Signal the ranks alone, so that their loader workers and loggers can help them finish."""
        children = [self.started[local].child for local in local_ranks]
        pids = [worker.view.pid for worker in self.workers.living] if children else []
        self._keeper.signal(children, signum, signal.SIGCONT, groups=self._spec.program.kind == "executable", pids=pids)

    def pass_on(self, signum: int) -> bool:
        """Signal only the processes with a handler, since SIGUSR1 and SIGUSR2 kill others. False if none has one."""
        living = [rank for rank in self.all_ranks if rank.view.alive and rank.view.pid]
        if linux.catches(os.getpid(), signum) is None:
            for probe in filter(None, (rank.probe for rank in living)):
                probe.channel.send(messages.SignalIfHandled(signum), wait=False)
            return True
        pids = {pid for rank in living for pid in _handler_of(rank, signum)}
        self._keeper.signal([], signum, pids=sorted(pids))
        if not pids:
            text = f"no rank has a handler for {signal_name(signum)}, so none was sent it"
            self._output.warn(text, text)
        return bool(pids)

    def set_suspended(self, suspended: bool) -> None:
        self._was_suspended = True
        self._keeper.signal(self.children, signal.SIGSTOP if suspended else signal.SIGCONT, groups=True)

    def close(self) -> None:
        relay = self._output.relay
        for started in self.started:
            relay.drain(started.streams)
            for stream in started.streams:
                relay.close(stream)
        for probe in self._probes:
            self._loop.drop(probe.channel)
            probe.close()
        self._listener.close()
        self._probes, relay.never_block = [], False


def _is_of_note(view: RankView) -> bool:
    return bool(
        not view.alive or view.quiet >= STALL or view.ending or view.nan or view.survived_nan or view.observations
    )


def _handler_of(rank: Rank, signum: int) -> list[int]:
    """Return the pid that handles the signal, if any: the rank's, or else that of its wrapper script's Python."""
    candidates = [rank.view.pid]
    if rank.probe and rank.is_probed:
        candidates.append(rank.probe.pid)
    return [pid for pid in candidates if linux.catches(pid, signum)][:1]
