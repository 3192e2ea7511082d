"""The process that talks to the other nodes. Its calls block and import torch, which the supervisor must not."""

import os
import select
import time

from .. import debug_log
from ..errors import LaunchError
from ..job.spec import RendezvousSettings
from ..protocol.wire import SERVICE_FD, Channel, Message, decode
from ..reaper.services import become_service
from .dynamic import DynamicRendezvous
from .liveness import LOST_AFTER, SUSPECT_AFTER, Heartbeats
from .rendezvous import JobOver, NotGathered, Refused, Rendezvous
from .shared_state import SharedState
from .static import StaticRendezvous

POLL, BEAT_EVERY, _LOOK_FOR_NEWCOMERS_EVERY = 0.2, 0.5, 1.0
_POLL_IN_TROUBLE = 0.03
_SUPERVISOR_SILENCE = 3.0


class Agent:
    def __init__(self, channel: Channel, rendezvous: RendezvousSettings) -> None:
        self._channel, self._settings = channel, rendezvous
        kind = StaticRendezvous if rendezvous.backend == "static" else DynamicRendezvous
        self._rendezvous: Rendezvous = kind(rendezvous, self._tell_roll)
        self._roll = ""
        self._awaits_restart = False

    def _tell(self, event: str, **fields: object) -> None:
        self._channel.send({"event": event, **fields}, wait=False)

    def _tell_roll(self, roll: str) -> None:
        if roll and roll != self._roll:
            self._roll = roll
            self._tell("roll", text=roll)

    def run_round(self, member: Message) -> None:
        self._awaits_restart = False
        try:
            found = self._rendezvous.gather(member | {"hosts_store": self._rendezvous.hosts_store})
            self._roll = ""
            self._tell(
                "placement",
                node=found.shared.node,
                members=found.members,
                addr=found.master_addr,
                port=found.master_port,
            )
            self._carry(found.shared)
        except (Refused, LaunchError) as refusal:
            self._tell("refused", why=str(refusal))
        except JobOver:
            self._tell("job_over")
        except NotGathered as failure:
            self._tell("not_gathered", why=str(failure))
        except Exception as error:  # every backend has errors of its own
            debug_log.swallowed("talking to the other nodes")
            if not self._awaits_restart:  # when its host takes the store down on purpose
                self._tell("store_lost", why=str(error).partition("\n")[0][:200])

    def _carry(self, shared: SharedState) -> None:
        heartbeats, changes, inquiry, decision = Heartbeats(), b"0", None, None
        heard_at = beat_at = looked_at = busy_at = time.monotonic()
        is_suspended = has_reported_silence = False
        while True:
            self._channel.flush()
            select.select([self._channel], [], [], _POLL_IN_TROUBLE if time.monotonic() < busy_at + 1 else POLL)
            requests, now = self._channel.receive(), time.monotonic()
            if self._channel.closed:
                os._exit(0)
            for request in requests:
                heard_at, is_suspended = now, request["do"] == "suspend"
                if request["do"] == "leave" and not request["restarts"]:
                    self._leave(shared, request)
                    return
                if request["do"] == "leave":
                    shared.sign_off()
                    self._awaits_restart = True
                if request["do"] in ("publish", "inquire", "propose"):
                    getattr(shared, request["do"])(request["body"])
                    busy_at = now if request["do"] != "publish" or request["body"]["has_ended"] else busy_at
            # A node whose supervisor is frozen must fall silent, though we could go on.
            if now - beat_at >= BEAT_EVERY and (is_suspended or now - heard_at < _SUPERVISOR_SILENCE):
                beat_at = now
                shared.beat()
            news = shared.poll()
            if requests:
                self._tell("in_touch")
            if decision:
                heartbeats.see({shared.neighbour: news.neighbour_beat}, time.monotonic())
                if self._awaits_restart and self._is_round_over(shared, heartbeats):
                    self._rendezvous.close(job_is_over=False)
                    return
                continue
            if decision := news.decision:
                self._tell("decision", decision=decision)
            if news.inquiry != inquiry:
                inquiry, busy_at = news.inquiry, now
                self._tell("inquiry", inquiry=inquiry)
            if shared.node == 0 and news.changes != changes:
                changes = news.changes
                self._tell("views", nodes=list(shared.collect().items()))
            now = time.monotonic()
            heartbeats.see({shared.neighbour: news.neighbour_beat}, now)
            if shared.neighbour in heartbeats.silent(SUSPECT_AFTER, now) and not has_reported_silence:
                heartbeats.see(dict(enumerate(shared.beats())), now)  # it may not have gone alone
                if shared.neighbour in heartbeats.silent(LOST_AFTER, now) and shared.neighbour != shared.node:
                    has_reported_silence = True
                    self._tell("silent", nodes=heartbeats.silent(LOST_AFTER - 2 * SUSPECT_AFTER, now))
            if (
                shared.node == 0
                and shared.nodes < self._settings.max_nodes
                and now - looked_at > _LOOK_FOR_NEWCOMERS_EVERY
            ):
                looked_at = now
                if self._rendezvous.nodes_waiting():
                    self._tell("newcomer")

    def _is_round_over(self, shared: SharedState, heartbeats: Heartbeats) -> bool:
        """Before a restart all nodes go on beating until the last has stopped its ranks, however long that takes."""
        if shared.sign_off(0) >= shared.nodes:
            return True
        if shared.neighbour in heartbeats.silent(LOST_AFTER, time.monotonic()):
            shared.declare_lost([shared.neighbour])
        if lost := shared.lost():
            self._tell("silent", nodes=lost)
            time.sleep(3 * POLL)  # for the others to read it, in case the store is ours
        return bool(lost)

    def _leave(self, shared: SharedState, request: Message) -> None:
        """Whoever serves a store stays until the others have heard the decision and stopped their ranks."""
        shared.sign_off()
        deadline = time.monotonic() + request["patience"]
        while (self._rendezvous.hosts_store or shared.node == 0) and time.monotonic() < deadline:
            if shared.sign_off(0) >= shared.nodes - request["lost"]:
                break
            time.sleep(0.02)
        self._rendezvous.close(
            job_is_over=request["job_is_over"] and (self._rendezvous.hosts_store or shared.node == 0)
        )


def main() -> None:
    become_service("ddp-courier")
    channel, courier = Channel.from_fd(SERVICE_FD), None
    while not channel.closed:
        channel.flush(wait=True)
        for request in channel.receive(wait=True):
            if request["do"] == "join":
                debug_log.write_to(request["debug_log"])
                courier = courier or Agent(channel, decode(RendezvousSettings, request["rendezvous"]))
                courier.run_round(request["member"])
                channel.send({"event": "round_over"})
    os._exit(0)
