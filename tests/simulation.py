"""Runs the core on a simulated clock. Ranks, keepers, agents and the store answer as the runtime's adapters do."""

import heapq
import itertools
import math
import random
from collections import defaultdict
from dataclasses import dataclass, field, replace

from ddplaunch.core import commands as do
from ddplaunch.core import events
from ddplaunch.core.job import Job, Phase
from ddplaunch.core.round import summary_of
from ddplaunch.core.rules import Rules
from ddplaunch.protocol import cluster
from ddplaunch.protocol.observations import RankView
from ddplaunch.protocol.verdicts import STALL

GATHERING_LIMIT = 20.0


@dataclass
class Fate:
    """What one rank will do in one attempt."""

    after: float = 1.0
    code: int | None = 0  # None hangs
    obeys_signal: bool = True
    saves_for: float = 0.0  # from the beginning of a stop
    start: str = "fine"  # or "not forked", or "impossible"
    is_unkillable: bool = False


@dataclass
class Process:
    fate: Fate
    began: float
    code: int | None = None
    ended: float = 0.0


@dataclass
class Store:
    """One round of it. Node 0 serves it."""

    members: dict = field(default_factory=dict)
    beats: dict = field(default_factory=dict)
    signed_off: set = field(default_factory=set)
    released: list = field(default_factory=list)
    decision: cluster.Decision | None = None


class World:
    def __init__(self, nodes=1, nproc=2, fates=None, seed=0, noise=0.0, **rules):
        """`fates(attempt, rank)` gives a `Fate`. `noise` is the chance that a message comes again, or again late."""
        self.random, self.noise, self.fates = random.Random(seed), noise, fates or (lambda *_: Fate())
        self.rules = Rules(nproc, has_agent=nodes > 1, max_nodes=nodes, **{"min_nodes": nodes} | rules)
        self.expects_faults = False
        self.store_node = 0  # as the placement has it; node 0 plays the store all the same
        self.now, self.stores, self._agenda, self._order = 0.0, defaultdict(Store), [], itertools.count()
        self.nodes = [Node(self, number) for number in range(nodes)]

    def at(self, moment, action):
        heapq.heappush(self._agenda, (moment, next(self._order), action))

    def after(self, seconds, action):
        self.at(self.now + seconds, action)

    def run(self, limit=300.0):
        for _ in range(200_000):
            running = [node for node in self.nodes if node.is_running]
            if not any(node.is_running or node.thaws_at < math.inf for node in self.nodes):
                return self
            due = min(running, key=lambda node: node.deadline, default=None)
            if self._agenda and (due is None or self._agenda[0][0] <= max(due.deadline, self.now)):
                self.now, _, action = heapq.heappop(self._agenda)
                action()
            else:
                self.now = max(self.now, due.deadline)
                assert self.now < limit, f"still {due.job.phase}"
                due.handle(events.Tick())
        raise AssertionError("the core spins")


class Node:
    def __init__(self, world, number):
        self.world, self.number, self.job = world, number, Job(world.rules)
        self.deadline, self.thaws_at = self.job.deadline(), math.inf
        self.is_killed = self.is_frozen = self.was_frozen = self.was_told_to_stop = False
        self.keeper = "fine"  # or "frozen", or "dead"
        self.template_takes, self.gpus_answer, self.gpus_held_until = 0.1, True, 0.0
        self.gpu_faults = []
        self.commands, self.history, self.reports, self.ended_at = [], [], [], None
        self.processes, self.placement, self.answered, self.stop_began = {}, None, 0, math.inf
        self.leftovers, self._looked_at = lambda seconds: [], None  # by the time since the ranks ended
        self.agent, self._told = Agent(self), None
        self._triggers, self._held, self._last_delivery, self._is_announced = defaultdict(list), [], 0.0, False

    @property
    def is_running(self):
        return not (self.is_killed or self.is_frozen or self.job.phase is Phase.DONE)

    @property
    def verdict(self):
        (report,) = self.reports
        return report.verdict

    def times_of(self, kind):
        return [moment for moment, command in self.commands if isinstance(command, kind)]

    def said(self, kind):
        return [command for _, command in self.commands if isinstance(command, kind)]

    # ---- What can befall it

    def on(self, phase, action, delay=0.0):
        self._triggers[phase].append((delay, action))

    def signal(self, signum):
        self.send(events.Signalled(signum))

    def kill(self):
        self.is_killed, self.thaws_at = True, math.inf
        self.agent.die()

    def freeze(self, seconds=math.inf):
        if self.is_running:
            self.was_frozen = True
            self.is_frozen, self.thaws_at = True, self.world.now + seconds
            if seconds < math.inf:
                self.world.after(seconds, self._thaw)

    def _thaw(self):
        self.is_frozen, self.thaws_at = False, math.inf
        held, self._held = self._held, []
        for action in held:
            self.when_running(action)

    def freeze_keeper(self):
        self.keeper = "frozen" if self.keeper == "fine" else self.keeper

    def kill_keeper(self):
        if self.keeper != "dead":
            self.keeper = "dead"
            self.agent.die()
            self.send(events.KeeperDied(-9))
            if self.job.phase in (Phase.SWEEPING, Phase.CLOSING):
                self._sweep()

    def kill_agent(self):
        if self.world.rules.has_agent and self.agent.is_alive:
            self.agent.die()
            self.send(events.AgentDied())

    # ---- Events

    def when_running(self, action):
        if self.is_frozen:
            self._held.append(action)
        elif self.is_running:
            action()

    def send(self, event):
        world = self.world
        self._last_delivery = max(self._last_delivery, world.now + world.random.uniform(0, 0.004))
        moments = [self._last_delivery]
        if world.random.random() < world.noise and not isinstance(event, events.Signalled | events.RankNotStarted):
            may_be_late = isinstance(event, events.RankStarted | events.RankExited | events.Swept)
            moments.append(self._last_delivery + (world.random.uniform(0, 2) if may_be_late else 0))
        for moment in moments:
            world.at(moment, lambda: self.when_running(lambda: self.handle(event)))

    def handle(self, event):
        now, phase = self.world.now, self.job.phase
        self.history.append((now, event))
        commands = self.job.handle(event, now)
        self.was_told_to_stop |= isinstance(event, events.Signalled | events.StopAsked) and bool(self.job.stop)
        self.deadline = self.job.deadline()
        for command in commands:
            self.commands.append((now, command))
            self._obey(command)
        if self.job.phase is not phase:
            for delay, action in self._triggers.pop(self.job.phase, []):
                self.world.after(delay, action)
        if self.job.phase is Phase.DONE:
            self.ended_at = now

    # ---- Commands

    def _obey(self, command):
        world = self.world
        assert self.placement or not isinstance(command, do.RanksCommand)
        match command:
            case do.PollRanks():
                self._observe()
            case do.TellAgent(message):
                self.agent.tell(message)
            case do.Gather(attempt, restarts, is_leaving):
                member = cluster.Member(f"n{self.number}", world.rules.nproc, "", attempt, restarts)
                member.is_leaving = is_leaving
                member.hosts_store = world.rules.has_agent and self.number == world.store_node
                self.agent.join(member) if world.rules.has_agent else self.send(cluster.Placement([member], 0, "", 0))
            case do.PrepareTemplate():
                world.after(self.template_takes, lambda: self.send(events.TemplateSettled()))
            case do.CheckGpus() if self.gpus_answer:
                self.send(
                    events.GpusChecked(self.gpu_faults, {"0": 1 << 30} if world.now < self.gpus_held_until else {})
                )
            case do.StartRanks(placement):
                assert not self.living, "the last attempt's ranks are still there"
                self.placement, self.processes, self.answered, self.stop_began = placement, {}, 0, math.inf
                self._is_announced = False
                for local in range(world.rules.nproc):
                    self._start(local, is_cold=False)
            case do.StartCold(local):
                self._start(local, is_cold=True)
            case do.CollectEvidence(request):
                self.answered = request.number
                self._observe()
            case do.LookAtSaves():
                self.stop_began = min(self.stop_began, world.now)
                self._tell_of_saves()
            case do.LookAtLeftovers():
                self._tell_of_leftovers()
            case do.AnnounceSignal(is_coming):
                self._is_announced = is_coming
                self._tell_of_saves()
            case do.SignalRanks(local_ranks, signum) if self.keeper == "fine":
                for local in self.living.keys() & set(local_ranks):
                    if self.processes[local].fate.obeys_signal:
                        self._end_after(0.02, local, -signum)
            case do.Sweep() if self.keeper != "frozen":
                self._sweep()
                if command.scope == "all":
                    self.agent.die()
            case do.KillKeeper():
                self.kill_keeper()
            case do.EndAttempt():
                self.placement = None
            case do.WriteReport():
                self.reports.append(command)
            case do.AwaitOutput():
                self.send(events.OutputWritten())
            case do.ShowFault(error) if not world.expects_faults:
                raise error

    @property
    def living(self):
        return {local: process for local, process in self.processes.items() if process.code is None}

    def _start(self, local, is_cold):
        assert not self.was_told_to_stop, "a rank starts after a stop"
        attempt = self.placement.attempt
        fate = self.world.fates(attempt, self.placement.first_rank(self.number) + local)
        if fate.start == "impossible" or (fate.start == "not forked" and not is_cold):
            self.send(events.RankNotStarted(attempt, local, "no", was_warm=not is_cold))
            return
        self.processes[local] = Process(fate, self.world.now)
        self.send(events.RankStarted(attempt, local))
        if fate.code is not None:
            self._end_after(fate.after, local, fate.code)

    def _end_after(self, seconds, local, code):
        process, attempt = self.processes[local], self.placement.attempt

        def end():
            if process.code is None and not process.fate.is_unkillable:
                process.code, process.ended = code, self.world.now
                if self.placement and self.keeper != "dead":
                    self.send(events.RankExited(attempt, local))
                    self._observe()

        self.world.after(seconds, lambda: self.when_running(end))

    def _observe(self):
        views = []
        for local, rank in enumerate(self.placement.ranks_of(self.number)):
            view = RankView(rank, joined=True, beats=1)
            if process := self.processes.get(local):
                view.exit_code, view.ended_at = process.code, process.ended
                if view.alive:
                    view.quiet = max(self.world.now - process.began - process.fate.after, 0)
                elif self.world.now - process.ended >= STALL:
                    view.quiet = STALL
            views.append(view)
        is_of_note = self.answered or any(not view.alive or view.quiet >= STALL for view in views)
        details = [RankView(view.rank, exit_code=view.exit_code, ended_at=view.ended_at) for view in views]
        told = self.placement.attempt, details if is_of_note else []
        is_new, self._told = told != self._told, told
        view = cluster.NodeView(list(map(summary_of, views)), told[1] if is_new else None, self.answered)
        self.send(events.Observed(self.placement.attempt, view))

    def _tell_of_saves(self):
        lasted = self.world.now - self.stop_began
        saves = [
            events.Save(f"{local}.pt") for local, process in self.living.items() if lasted < process.fate.saves_for
        ]
        status = events.StopStatus(self.placement.attempt, saves, writes=[], is_signal_announced=self._is_announced)
        status.sizes = {save.name: [int(lasted * 10)] for save in saves}
        self.send(status)

    def _tell_of_leftovers(self):
        """Their `moved` is given as bytes a second."""
        now = self.world.now
        self.stop_began = min(self.stop_began, now)
        elapsed, self._looked_at = now - (self._looked_at or now), now
        if (leftovers := self.leftovers(now - self.stop_began)) is not None:
            seen = [replace(leftover, moved=int(leftover.moved * elapsed)) for leftover in leftovers]
            self.send(events.LeftoversSeen(self.placement.attempt, seen))

    def _sweep(self):
        for process in self.living.values():
            process.code = None if process.fate.is_unkillable else -9
        self.send(events.Swept(self.job.sweeps, 0, [f"rank {local}" for local in self.living]))


class Agent:
    """What cluster/agent.py does, with news pushed where that polls for it."""

    def __init__(self, node):
        self.node, self.world, self.is_alive, self.has_failed = node, node.world, True, False
        self.store, self.last_store, self.leave, self.rounds = None, None, None, 0

    def _through_store(self, action):
        """A call waits while the store's host is frozen."""
        host, store = self.world.nodes[0], self.store

        def call():
            if self.store is store and store is not None:
                action()

        if host.agent.is_alive:
            host.when_running(call)
        elif store is not None:
            self._end_round(cluster.StoreLost("closed"))

    def _end_round(self, *last_words):
        if self.is_alive and self.store is not None:
            is_expected = self.leave and self.leave.restarts and last_words == (cluster.StoreLost("closed"),)
            for message in (*(() if is_expected else last_words), cluster.RoundOver()):
                self.node.send(message)
        self.store = None

    def die(self):
        self.has_failed |= self.node.job.phase not in (Phase.CLOSING, Phase.REPORTING, Phase.DONE)
        self.is_alive, self.store = False, None

    def _peers(self):
        return [node.agent for node in self.world.nodes if node.agent.store is self.store]

    def join(self, member):
        if not self.is_alive:
            return
        store = self.store = self.world.stores[self.rounds]
        self.leave, self.rounds = None, self.rounds + 1
        store.members[self.node.number] = member

        def give_up():
            if self.store is store and not store.beats:
                self._end_round(cluster.NodesDidNotGather("time is up"))

        self.world.after(GATHERING_LIMIT, give_up)
        if len(self._peers()) == len(self.world.nodes):
            self._through_store(self._place)

    def _place(self):
        store = self.store
        store.beats = dict.fromkeys(store.members, self.world.now)
        members = [member for _, member in sorted(store.members.items())]
        for agent in self._peers():
            agent.last_store = store
            agent.node.send(cluster.Placement(members, agent.node.number, "", 0))

    def tell(self, message):
        if isinstance(message, cluster.Leave):
            self.leave = message
        self._through_store(lambda: self._carry(message))

    def _carry(self, message):
        store, node, now = self.store, self.node, self.world.now
        store.beats[node.number] = now
        match message:
            case cluster.Heartbeat():
                node.send(cluster.InTouch())
                self._look_for_silence()
            case cluster.NodeView() if not store.decision:
                self.world.nodes[0].send(cluster.PeerViews({node.number: message}))
            case cluster.EvidenceRequest() | cluster.Decision() if not store.decision:
                store.decision = message if isinstance(message, cluster.Decision) else None
                for agent in self._peers():
                    agent.node.send(message)
            case cluster.Released(nodes):
                store.released = nodes
                for agent in self._peers() if not store.decision else []:
                    agent.node.send(message)
            case cluster.Leave():
                store.signed_off.add(node.number)
                if node.number in store.released and not message.restarts:
                    del store.beats[node.number]
                if not message.restarts and node.number == 0:
                    self.world.after(message.patience, lambda: self.store is store and self._end_round())
                for agent in self._peers():
                    agent._leave_if_free()

    def _leave_if_free(self):
        if leave := self.leave:
            needed = len(self.world.nodes) - leave.lost if leave.restarts or self.node.number == 0 else 0
            if len(self.store.signed_off) >= needed:
                self._end_round()

    def _look_for_silence(self):
        store = self.store
        silent = [node for node, beat in store.beats.items() if self.world.now - beat > self.world.rules.timings.lost]
        if silent and not store.decision:
            self.node.send(cluster.NodesSilent(silent, [f"n{node}" for node in silent]))
        elif silent and self.leave and self.leave.restarts:
            self._end_round(cluster.NodesSilent(silent, [f"n{node}" for node in silent]))
