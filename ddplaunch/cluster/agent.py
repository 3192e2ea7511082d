"""The process that talks to the other nodes. Its calls block and import torch, which the supervisor must not."""

import os
import select
import time
from dataclasses import replace

from .. import debug_log
from ..checks import catalog  # noqa: F401  (only the records that are imported can be decoded)
from ..errors import LaunchError
from ..protocol import cluster, node_facts  # noqa: F401  (node_facts too is imported for decoding)
from ..protocol.cluster import LOST_AFTER, SUSPECT_AFTER, Member, RendezvousSettings
from ..protocol.codec import Message
from ..protocol.wire import SERVICE_FD, Channel
from ..reaper.services import become_service
from .dynamic import DynamicRendezvous
from .inquiries import Inquiries
from .liveness import Heartbeats
from .rendezvous import JobOver, NotGathered, Rendezvous, Tell, repeating
from .shared_state import SharedState
from .static import StaticRendezvous

POLL, BEAT_EVERY, _LOOK_FOR_NEWCOMERS_EVERY = 0.2, 0.5, 1.0
_POLL_IN_TROUBLE = 0.03
_SUPERVISOR_SILENCE = 3.0
_SIGN_OF_LIFE_EVERY = 10.0


def rendezvous_for(settings: RendezvousSettings, tell: Tell) -> Rendezvous:
    return StaticRendezvous(settings, tell) if settings.backend == "static" else DynamicRendezvous(settings, tell)


class Agent:
    """Carries messages between this node's supervisor and the store, one round for each attempt.

    The main thread enters it. While that gathers the nodes, other threads send statuses and signs of life.
    """

    def __init__(self, channel: Channel, settings: RendezvousSettings) -> None:
        self._channel, self._settings = channel, settings
        self._rendezvous = rendezvous_for(settings, self._tell_status)
        self._status = ""
        self._awaits_restart = False

    def _tell(self, message: Message) -> None:
        self._channel.send(message, wait=False)

    def _tell_status(self, status: cluster.GatheringStatus) -> None:
        if status.text and status.text != self._status:
            self._status = status.text
            self._tell(status)

    def run_round(self, member: Member) -> None:
        self._awaits_restart, self._status = False, ""
        try:
            # A spare node may wait for days inside torch, and must be told from an agent that is frozen.
            with repeating(_SIGN_OF_LIFE_EVERY, lambda: self._tell(cluster.InTouch())):
                found = self._rendezvous.gather(replace(member, hosts_store=self._rendezvous.hosts_store))
            self._tell(cluster.Placement(found.members, found.shared.node, found.master_addr, found.master_port))
            self._carry(found.shared)
        except LaunchError as refusal:
            self._tell(cluster.JoinRefused(str(refusal), refusal.exit_code))
        except JobOver:
            self._tell(cluster.JobIsOver())
        except NotGathered as failure:
            self._tell(cluster.NodesDidNotGather(str(failure)))
        except Exception as error:  # every backend has errors of its own
            debug_log.swallowed("talking to the other nodes")
            if not self._awaits_restart:  # before a restart, the store's host takes it down on purpose
                self._tell(cluster.StoreLost(str(error).partition("\n")[0][:200]))

    def _carry(self, shared: SharedState) -> None:
        """Pass messages both ways until this node has left the round."""
        heartbeats, changes, request, decision = Heartbeats(), b"0", None, None
        heard_at = beat_at = looked_at = busy_at = time.monotonic()
        is_suspended = has_reported_silence = False
        inquiries, released = Inquiries(shared), shared.released
        while True:
            self._channel.flush()
            select.select([self._channel], [], [], _POLL_IN_TROUBLE if time.monotonic() < busy_at + 1 else POLL)
            messages, now = self._channel.receive(), time.monotonic()
            if self._channel.closed:
                os._exit(0)
            for message in messages:
                heard_at, is_suspended = now, message == cluster.Heartbeat(is_suspended=True)
                match message:
                    case cluster.Leave(restarts=False):
                        self._leave(shared, message)
                        return
                    case cluster.Leave():
                        shared.sign_off()
                        self._awaits_restart = True
                    case cluster.NodeView():
                        shared.publish(message)
                        busy_at = now if message.has_failure else busy_at
                    case cluster.EvidenceRequest():
                        shared.ask(message)
                        busy_at = now
                    case cluster.Released(nodes):
                        shared.release(nodes)
                    case cluster.Decision():
                        shared.propose(message)
                        busy_at = now
                    case cluster.Inquiry() | cluster.Announcement():
                        inquiries.send(message)
                    case cluster.Reply():
                        inquiries.reply(message)
            # A node whose supervisor is frozen must fall silent, even though its agent is alive.
            if now - beat_at >= BEAT_EVERY and (is_suspended or now - heard_at < _SUPERVISOR_SILENCE):
                beat_at = now
                shared.beat()
            news = shared.poll()
            if messages:
                self._tell(cluster.InTouch())
            heartbeats.see(news.beats, time.monotonic())
            for notice in inquiries.news(news.notices):
                self._tell(notice)
            if decision:
                if self._awaits_restart and self._is_round_over(shared, heartbeats):
                    self._rendezvous.close(job_is_over=False)
                    return
                continue
            if shared.released != released:  # told before the decision, so that a restart does not count on them
                released = shared.released
                self._tell(cluster.Released(released))
            if decision := news.decision:
                self._tell(decision)
            if news.request and news.request != request:
                request, busy_at = news.request, now
                self._tell(request)
            # While the supervisor is behind, views wait in the store, where newer ones replace them.
            if shared.node == 0 and news.changes != changes and not self._channel.backlog:
                changes = news.changes
                self._tell(cluster.PeerViews(shared.collect()))
            has_reported_silence = has_reported_silence or self._report_silence(shared, heartbeats)
            has_room = shared.node == 0 and shared.nodes < self._settings.max_nodes
            if has_room and now - looked_at > _LOOK_FOR_NEWCOMERS_EVERY:
                looked_at = now
                if self._rendezvous.nodes_waiting():
                    self._tell(cluster.Newcomer())

    def _report_silence(self, shared: SharedState, heartbeats: Heartbeats) -> bool:
        now = time.monotonic()
        if shared.neighbour == shared.node or shared.neighbour not in heartbeats.silent(SUSPECT_AFTER, now):
            return False
        heartbeats.see(dict(enumerate(shared.beats())), now)  # other nodes may have gone with the neighbour
        if is_lost := shared.neighbour in heartbeats.silent(LOST_AFTER, now):
            silent = heartbeats.silent(LOST_AFTER - 2 * SUSPECT_AFTER, now)
            self._tell(cluster.NodesSilent(silent, shared.hosts(silent)))
        return is_lost

    def _is_round_over(self, shared: SharedState, heartbeats: Heartbeats) -> bool:
        """True once every node has stopped its ranks for the restart, however long that takes, or one is lost."""
        if shared.count_signed_off() >= shared.nodes:
            return True
        if shared.neighbour in heartbeats.silent(LOST_AFTER, time.monotonic()):
            shared.declare_lost([shared.neighbour])
        if lost := shared.lost():
            self._tell(cluster.NodesSilent(lost, shared.hosts(lost)))
            time.sleep(3 * POLL)  # the others must read who is lost before our store goes
        return bool(lost)

    def _leave(self, shared: SharedState, leave: cluster.Leave) -> None:
        """Sign off. A store's host stays until the others have heard the decision and stopped their ranks."""
        shared.sign_off()
        if shared.node in shared.released:
            shared.stop_beating()
        deadline, is_host = time.monotonic() + leave.patience, self._rendezvous.hosts_store or shared.node == 0
        while is_host and time.monotonic() < deadline and shared.count_signed_off() < shared.nodes - leave.lost:
            time.sleep(0.02)
        self._rendezvous.close(job_is_over=leave.job_is_over and is_host)


def main() -> None:
    become_service("ddp-agent")
    channel, agent = Channel.from_fd(SERVICE_FD), None
    while not channel.closed:
        channel.flush(wait=True)
        for message in channel.receive(wait=True):
            if isinstance(message, cluster.Join):
                debug_log.write_to(message.debug_log)
                agent = agent or Agent(channel, message.rendezvous)
                agent.run_round(message.member)
                channel.send(cluster.RoundOver())
    os._exit(0)
