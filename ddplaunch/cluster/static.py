"""Gathers a fixed set of nodes at node 0's store, which is new for each attempt and serves the ranks as well.

torch's static handler does no more than open this store, and blocks without telling who is missing.
"""

import json
import os
import time
from typing import Any

from torch.distributed import PrefixStore

from ..job.spec import Rendezvous
from ..wire import Message, dumps
from ..words import listing, number_ranges
from . import addresses
from .board import Board
from .gathering import POLL, STORE_ERRORS, NotGathered, Refused, Round, Tell, check_same_job, connect, serve, within
from .liveness import Heartbeats

_PREFIX = "ddplaunch"
_PRESENT_WITHIN = 2.0
_DEFAULT_TIMEOUT = 900.0


class StaticGathering:
    def __init__(self, rendezvous: Rendezvous, tell: Tell) -> None:
        self._rendezvous, self._tell = rendezvous, tell
        self._where = addresses.with_port(rendezvous.host, rendezvous.port)
        self._job = {"job_id": rendezvous.job_id, "nnodes": str(rendezvous.max_nodes), "token": os.urandom(8).hex()}
        self._store: Any = None
        self._roll = ""
        self.hosts_store = rendezvous.node_rank == 0

    def gather(self, member: Message) -> Round:
        rendezvous = self._rendezvous
        timeout = float(rendezvous.conf.get("timeout", _DEFAULT_TIMEOUT))
        self._deadline, self._store = time.monotonic() + timeout, None
        while True:
            try:
                board = self._host(member) if self.hosts_store else self._join(member)
                if board:
                    return Round(board, board.members(), rendezvous.host, rendezvous.port)
            except STORE_ERRORS:  # the last attempt's store, on its way out; or node 0 was started anew
                if self.hosts_store:
                    raise
            self._wait(f"waiting for node 0 at {self._where}")

    def _wait(self, roll: str) -> None:
        self._tell(roll)
        if time.monotonic() > self._deadline:
            raise NotGathered(f"the nodes did not gather in time: {roll}")
        time.sleep(POLL)

    def _board(self) -> Board:
        return Board(PrefixStore(_PREFIX, self._store), self._rendezvous.node_rank, self._rendezvous.max_nodes)

    def _refuse_second_node_zero(self, host: str) -> None:
        other = connect(host, self._rendezvous.port)
        known = other and within(3, lambda: other.check([f"{_PREFIX}/job"]) and json.loads(other.get(f"{_PREFIX}/job")))
        if known and known["token"] != self._job["token"]:
            check_same_job(known, self._rendezvous.job_id, self._job["nnodes"], self._where)
            raise Refused(
                f"node rank 0 is taken: another launcher serves {self._where}; give each node its own --node-rank"
            )

    def _host(self, member: Message) -> Board:
        try:
            self._store = serve(self._rendezvous.host, self._rendezvous.port)
        except addresses.PortBusy:
            self._refuse_second_node_zero("127.0.0.1")
            raise
        board, heartbeats = self._board(), Heartbeats()
        board.open()
        board.introduce(member)
        board.store.multi_set(["roll", "complaint"], ["", ""])
        board.store.set("job", dumps(self._job | {"attempt": member["attempt"]}))
        hosts: dict[int, str] = {}
        next_check = time.monotonic()
        while True:
            board.beat()
            beats, now = board.beats(), time.monotonic()
            heartbeats.see(dict(enumerate(beats)), now)
            gone = set(heartbeats.silent(_PRESENT_WITHIN, now))
            here = [node for node, beat in enumerate(beats) if beat != b"0" and node not in gone]
            if len(here) == board.nodes:
                board.store.set("roll", "complete")
                return board
            hosts = {node: hosts.get(node) or json.loads(board.store.get(f"member/{node}"))["host"] for node in here}
            missing = number_ranges(set(range(board.nodes)) - set(here))
            arrived = listing([f"{node} ({host})" for node, host in hosts.items()], 8)
            roll = f"{len(here)} of {board.nodes} nodes at {self._where}; here: {arrived}; missing: {missing}"
            roll += board.store.get("complaint").decode()
            board.store.set("roll", roll)
            if now >= next_check:  # the address may well be another machine's, whose launcher is node 0 too
                self._refuse_second_node_zero(self._rendezvous.host)
                next_check = time.monotonic() + 3
            self._wait(roll)

    def _join(self, member: Message) -> Board | None:
        self._store = connect(self._rendezvous.host, self._rendezvous.port)
        if self._store is None or not (board := self._board()).store.check(["job"]):
            return None
        job = json.loads(board.store.get("job"))
        if job["attempt"] < member["attempt"]:
            return None
        try:
            check_same_job(job, self._rendezvous.job_id, self._job["nnodes"], self._where)
            self._claim_rank(board)
        except Refused as refusal:
            board.store.set("complaint", f"; turned away {member['host']}: {str(refusal).split(';')[0]}")
            raise
        board.introduce(member)
        while True:
            board.beat()
            if (roll := board.store.get("roll").decode()) == "complete":
                return board
            self._wait(roll)

    def _claim_rank(self, board: Board) -> None:
        """A claim lapses with its heartbeat, so that a launcher can be stopped and started again while others wait."""
        if board.store.add(f"claim/{board.node}", 1) == 1:
            return
        before = board.beats()[board.node]
        time.sleep(_PRESENT_WITHIN)
        if board.beats()[board.node] != before or board.store.get("roll") == b"complete":
            owner = json.loads(board.store.get(f"member/{board.node}"))["host"]
            raise Refused(
                f"node rank {board.node} is taken by a launcher on {owner}; give each node its own --node-rank"
            )

    def nodes_waiting(self) -> int:
        return 0

    def close(self, *, job_is_over: bool) -> None:
        self._store = None
