"""Gathers a fixed set of nodes at node 0's store, which is new for each attempt and serves the ranks as well.

torch's static handler does no more than open this store, and blocks without telling who is missing.
"""

import contextlib
import os
import time
from dataclasses import replace
from typing import Any

from torch.distributed import PrefixStore

from ..protocol.cluster import GatheringStatus, Member, RendezvousSettings
from ..protocol.codec import dumps, loads
from ..words import listing, number_ranges
from . import addresses, reach
from .liveness import Heartbeats
from .rendezvous import (
    POLL,
    STORE_ERRORS,
    Gathered,
    JobIdentity,
    NotGathered,
    Refused,
    Tell,
    check_same_job,
    connect,
    serve,
    within,
)
from .shared_state import SharedState

_PREFIX, _COMPLETE = "ddplaunch", b"complete"
_PRESENT_WITHIN = 2.0
_DEFAULT_TIMEOUT = 900.0
_SLOWEST_POLL = 0.5
_POLLS_A_SECOND = 1000  # of all nodes together
_OWN_NODE_RANK = "give each node its own --node-rank"


class StaticRendezvous:
    """The `Rendezvous` of the static backend. Only one thread enters it."""

    def __init__(self, settings: RendezvousSettings, tell: Tell) -> None:
        self._settings, self._tell = settings, tell
        self._where = addresses.with_port(settings.host, settings.port)
        self._job = JobIdentity(settings.job_id, str(settings.max_nodes), os.urandom(8).hex())
        self._store: Any = None
        self._pause = min(max(POLL, settings.max_nodes / _POLLS_A_SECOND), _SLOWEST_POLL)
        self._heard = ""  # who was here and who was missing, as node 0 last told us
        self.hosts_store = settings.node_rank == 0

    def gather(self, member: Member) -> Gathered:
        settings = self._settings
        timeout = float(settings.conf.get("timeout", _DEFAULT_TIMEOUT))
        self._deadline, self._store, self._heard = time.monotonic() + timeout, None, ""
        if self.hosts_store:
            shared = self._host(member)
            members = shared.tell_shape()
            shared.store.set("status", _COMPLETE)
            return Gathered(shared, members, settings.host, settings.port)
        found = reach.Knock("open")
        while True:
            before = found
            self._store, found = connect(settings.host, settings.port)
            # The store may vanish: the last attempt's is on its way out, or node 0 is being started anew.
            with contextlib.suppress(*STORE_ERRORS):
                if self._store and not (shared := self._shared_state()).store.check(["job"]):
                    found = replace(found, outcome="other_store")
                elif self._store and self._join(shared, member):
                    return Gathered(shared, shared.hear_shape(), settings.host, settings.port)
            # Node 0's own store looks like a stranger for a moment, as it opens or closes.
            is_doubtful = found.outcome in ("stranger", "other_store") and found != before
            status = reach.waiting_for("node 0", settings.host, settings.port, before if is_doubtful else found)
            status.text += f"; before that, {self._heard}" if self._heard else ""
            is_starting = is_doubtful or found.outcome in ("open", "refused")
            self._wait(status, self._pause if is_starting else _SLOWEST_POLL)

    def _wait(self, status: GatheringStatus, pause: float) -> None:
        self._tell(status)
        if time.monotonic() > self._deadline:
            raise NotGathered("the nodes did not gather in time")
        time.sleep(pause)

    def _shared_state(self) -> SharedState:
        return SharedState(PrefixStore(_PREFIX, self._store), self._settings.node_rank, self._settings.max_nodes)

    def _refuse_second_node_zero(self, host: str) -> None:
        other, _ = connect(host, self._settings.port, _PRESENT_WITHIN)
        known = other and within(3, lambda: other.check([f"{_PREFIX}/job"]) and other.get(f"{_PREFIX}/job"))
        if known and (theirs := loads(JobIdentity, known)).token != self._job.token:
            check_same_job(theirs, self._job, self._where)
            raise Refused(f"node rank 0 is taken: another launcher serves {self._where}", _OWN_NODE_RANK)

    def _host(self, member: Member) -> SharedState:
        """Serve the store as node 0, and wait until every node beats in it."""
        try:
            self._store = serve(self._settings.host, self._settings.port)
        except addresses.PortBusy:
            self._refuse_second_node_zero("127.0.0.1")
            raise
        shared, heartbeats = self._shared_state(), Heartbeats()
        shared.open()
        shared.introduce(member)
        shared.store.multi_set(["status", "complaint"], [dumps(GatheringStatus("")), ""])
        shared.store.set("job", dumps(replace(self._job, attempt=member.attempt)))
        hosts: dict[int, str] = {}
        next_check, listening = time.monotonic() + _SLOWEST_POLL, None
        while True:
            shared.beat()
            beats, now = shared.beats(), time.monotonic()
            heartbeats.see(dict(enumerate(beats)), now)
            gone = set(heartbeats.silent(_PRESENT_WITHIN, now))
            here = [node for node, beat in enumerate(beats) if beat != b"0" and node not in gone]
            if len(here) == shared.nodes:
                return shared
            hosts = {node: hosts.get(node) or shared.member(node).host for node in here}
            missing = number_ranges(set(range(shared.nodes)) - set(here))
            arrived = listing([f"{node} ({host})" for node, host in hosts.items()], 8)
            status = GatheringStatus(f"{len(here)} of {shared.nodes} nodes at {self._where}")
            status.text += f"; here: {arrived}; missing: {missing}{shared.store.get('complaint').decode()}"
            if listening:
                status = GatheringStatus(f"{status.text}; {listening.text}", listening.fix)
            shared.store.set("status", dumps(status))
            self._wait(status, POLL)
            if now >= next_check:  # the address may well be another machine's, whose launcher is node 0 too
                self._refuse_second_node_zero(self._settings.host)
                listening = listening or reach.listening("node 0", self._settings.host, self._settings.port)
                next_check = time.monotonic() + 3

    def _join(self, shared: SharedState, member: Member) -> bool:
        """Wait in node 0's store until all are there. Return False at once if it is an earlier attempt's store."""
        job = loads(JobIdentity, shared.store.get("job"))
        if job.attempt < member.attempt:
            return False
        try:
            check_same_job(job, self._job, self._where)
            self._claim_rank(shared)
        except Refused as refusal:
            shared.store.set("complaint", f"; turned away {member.host}: {refusal.why}")
            raise
        shared.introduce(member)
        while True:
            shared.beat()
            if (told := shared.store.get("status")) == _COMPLETE:
                return True
            status = loads(GatheringStatus, told)
            self._heard = status.text
            self._wait(status, self._pause)

    def _claim_rank(self, shared: SharedState) -> None:
        """A claim lapses with its heartbeat, so that a launcher can be stopped and started again while others wait."""
        if shared.store.add(f"claim/{shared.node}", 1) == 1:
            return
        before = shared.beats()[shared.node]
        time.sleep(_PRESENT_WITHIN)
        if shared.beats()[shared.node] != before or shared.store.get("status") == _COMPLETE:
            owner = shared.member(shared.node).host
            raise Refused(f"node rank {shared.node} is taken by a launcher on {owner}", _OWN_NODE_RANK)

    def nodes_waiting(self) -> int:
        return 0

    def close(self, *, job_is_over: bool) -> None:
        self._store = None
