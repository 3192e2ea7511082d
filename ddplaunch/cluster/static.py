"""Gathers a fixed set of nodes at node 0's store, which is new for each attempt and serves the ranks as well.

torch's static handler does no more than open this store, and blocks without telling who is missing.
"""

import os
import time
from dataclasses import replace
from typing import Any

from torch.distributed import PrefixStore

from ..protocol.cluster import Member, RendezvousSettings
from ..protocol.codec import dumps, loads
from ..words import listing, number_ranges
from . import addresses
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

_PREFIX = "ddplaunch"
_PRESENT_WITHIN = 2.0
_DEFAULT_TIMEOUT = 900.0
_OWN_NODE_RANK = "give each node its own --node-rank"


class StaticRendezvous:
    def __init__(self, settings: RendezvousSettings, tell: Tell) -> None:
        self._settings, self._tell = settings, tell
        self._where = addresses.with_port(settings.host, settings.port)
        self._job = JobIdentity(settings.job_id, str(settings.max_nodes), os.urandom(8).hex())
        self._store: Any = None
        self.hosts_store = settings.node_rank == 0

    def gather(self, member: Member) -> Gathered:
        settings = self._settings
        timeout = float(settings.conf.get("timeout", _DEFAULT_TIMEOUT))
        self._deadline, self._store = time.monotonic() + timeout, None
        while True:
            try:
                shared = self._host(member) if self.hosts_store else self._join(member)
                if shared:
                    return Gathered(shared, shared.members(), settings.host, settings.port)
            except STORE_ERRORS:  # the last attempt's store, on its way out; or node 0 was started anew
                if self.hosts_store:
                    raise
            self._wait(f"waiting for node 0 at {self._where}")

    def _wait(self, status: str) -> None:
        self._tell(status)
        if time.monotonic() > self._deadline:
            raise NotGathered(f"the nodes did not gather in time: {status}")
        time.sleep(POLL)

    def _shared_state(self) -> SharedState:
        return SharedState(PrefixStore(_PREFIX, self._store), self._settings.node_rank, self._settings.max_nodes)

    def _refuse_second_node_zero(self, host: str) -> None:
        other = connect(host, self._settings.port)
        known = other and within(3, lambda: other.check([f"{_PREFIX}/job"]) and other.get(f"{_PREFIX}/job"))
        if known and (theirs := loads(JobIdentity, known)).token != self._job.token:
            check_same_job(theirs, self._job, self._where)
            raise Refused(f"node rank 0 is taken: another launcher serves {self._where}", _OWN_NODE_RANK)

    def _host(self, member: Member) -> SharedState:
        try:
            self._store = serve(self._settings.host, self._settings.port)
        except addresses.PortBusy:
            self._refuse_second_node_zero("127.0.0.1")
            raise
        shared, heartbeats = self._shared_state(), Heartbeats()
        shared.open()
        shared.introduce(member)
        shared.store.multi_set(["status", "complaint"], ["", ""])
        shared.store.set("job", dumps(replace(self._job, attempt=member.attempt)))
        hosts: dict[int, str] = {}
        next_check = time.monotonic()
        while True:
            shared.beat()
            beats, now = shared.beats(), time.monotonic()
            heartbeats.see(dict(enumerate(beats)), now)
            gone = set(heartbeats.silent(_PRESENT_WITHIN, now))
            here = [node for node, beat in enumerate(beats) if beat != b"0" and node not in gone]
            if len(here) == shared.nodes:
                shared.store.set("complete", "yes")
                return shared
            hosts = {node: hosts.get(node) or shared.member(node).host for node in here}
            missing = number_ranges(set(range(shared.nodes)) - set(here))
            arrived = listing([f"{node} ({host})" for node, host in hosts.items()], 8)
            status = f"{len(here)} of {shared.nodes} nodes at {self._where}; here: {arrived}; missing: {missing}"
            status += shared.store.get("complaint").decode()
            shared.store.set("status", status)
            if now >= next_check:  # the address may well be another machine's, whose launcher is node 0 too
                self._refuse_second_node_zero(self._settings.host)
                next_check = time.monotonic() + 3
            self._wait(status)

    def _join(self, member: Member) -> SharedState | None:
        self._store = connect(self._settings.host, self._settings.port)
        if self._store is None or not (shared := self._shared_state()).store.check(["job"]):
            return None
        job = loads(JobIdentity, shared.store.get("job"))
        if job.attempt < member.attempt:
            return None
        try:
            check_same_job(job, self._job, self._where)
            self._claim_rank(shared)
        except Refused as refusal:
            shared.store.set("complaint", f"; turned away {member.host}: {refusal.why}")
            raise
        shared.introduce(member)
        while True:
            shared.beat()
            if shared.store.check(["complete"]):
                return shared
            self._wait(shared.store.get("status").decode())

    def _claim_rank(self, shared: SharedState) -> None:
        """A claim lapses with its heartbeat, so that a launcher can be stopped and started again while others wait."""
        if shared.store.add(f"claim/{shared.node}", 1) == 1:
            return
        before = shared.beats()[shared.node]
        time.sleep(_PRESENT_WITHIN)
        if shared.beats()[shared.node] != before or shared.store.check(["complete"]):
            owner = shared.member(shared.node).host
            raise Refused(f"node rank {shared.node} is taken by a launcher on {owner}", _OWN_NODE_RANK)

    def nodes_waiting(self) -> int:
        return 0

    def close(self, *, job_is_over: bool) -> None:
        self._store = None
