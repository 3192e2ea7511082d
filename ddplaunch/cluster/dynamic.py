"""Gathers nodes through torch's rendezvous handlers: c10d, etcd and plugins."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any

import psutil
from torch.distributed import PrefixStore
from torch.distributed.elastic import rendezvous as elastic
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

from ..protocol.cluster import Member, RendezvousSettings
from ..protocol.codec import dumps, loads
from ..words import listing
from . import addresses
from .rendezvous import Gathered, JobIdentity, JobOver, NotGathered, Refused, Tell, check_same_job, connect, serve
from .shared_state import SharedState

_DEFAULT_JOIN_TIMEOUT = 600.0
_LAST_CALL_WHEN_REGROUPING = timedelta(seconds=5)
_OWNER_KEY = "ddplaunch/owner"


class DynamicRendezvous:
    def __init__(self, settings: RendezvousSettings, tell: Tell) -> None:
        self._settings, self._tell = settings, tell
        self._where = settings.endpoint or addresses.with_port(settings.host, settings.port)
        self._handler: Any = None
        self._ranks_store: Any = None
        self.hosts_store = False
        # The handler would hand the ranks one store for all attempts, stale keys included.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"

    def gather(self, member: Member) -> Gathered:
        self._ranks_store = None
        try:
            if self._handler is None:
                self._connect()
            with self._telling_who_is_here():
                found = self._handler.next_rendezvous()
        except elastic.RendezvousClosedError:
            raise Refused(f"the job {self._settings.job_id!r} at {self._where} is over; use a new --rdzv-id") from None
        except elastic.RendezvousError as error:
            if type(error).__name__ == "RendezvousGracefulExitError":
                raise JobOver from None
            raise NotGathered(
                f"the rendezvous at {self._where} failed: {type(error).__name__} {error}".strip()
            ) from None
        self._shorten_last_call()
        self._meeting_store = found.store  # one written in Python, as etcd's is, loses its methods once unreferenced
        shared = SharedState(PrefixStore("ddplaunch", found.store), found.rank, found.world_size)
        member = replace(member, hosts_store=self.hosts_store)
        if found.rank == 0:
            shared.open()
            address = self._own_address()
            self._ranks_store = serve(address, 0)
            member.address, member.port = address, self._ranks_store.port
            if not self._settings.serve_store:
                self._ranks_store = None
        shared.introduce(member)
        members = shared.members()
        return Gathered(shared, members, members[0].address, members[0].port)

    def _own_address(self) -> str:
        return self._settings.local_addr or addresses.address_towards(self._settings.host)

    def _connect(self) -> None:
        settings = self._settings
        parameters = elastic.RendezvousParameters(
            *(settings.backend, settings.endpoint, settings.job_id, settings.min_nodes, settings.max_nodes),
            settings.local_addr or None,
            **settings.conf,
        )
        deadline = time.monotonic() + float(settings.conf.get("join_timeout", _DEFAULT_JOIN_TIMEOUT))
        self._tell(f"waiting for the rendezvous at {self._where}")
        while self._handler is None:
            try:
                self._handler = get_rendezvous_handler(parameters)
            except elastic.RendezvousConnectionError:  # its host may be later than one read timeout
                if time.monotonic() > deadline:
                    raise
                time.sleep(1)
            except (ValueError, ImportError) as error:
                raise Refused(f"--rdzv-backend {settings.backend}: {error}") from None
        if settings.backend == "c10d" and settings.conf.get("store_type", "tcp") == "tcp":
            self._check_owner()

    def _check_owner(self) -> None:
        """A store that a launcher hosts ends with that launcher's job, so no other job may use it."""
        settings = self._settings
        listening = (c for c in psutil.Process().net_connections("tcp") if c.status == psutil.CONN_LISTEN)
        self.hosts_store = any(connection.laddr[1:] == (settings.port,) for connection in listening)
        store = connect(settings.host, settings.port)
        if store is None:
            return
        nnodes = ":".join(map(str, sorted({settings.min_nodes, settings.max_nodes})))
        ours = JobIdentity(settings.job_id, nnodes)
        if self.hosts_store:
            store.set(_OWNER_KEY, dumps(ours))
        for _ in range(10):
            if store.check([_OWNER_KEY]):
                check_same_job(loads(JobIdentity, store.get(_OWNER_KEY)), ours, self._where)
                return
            time.sleep(0.1)
        first = store.compare_set(f"ddplaunch/job/{settings.job_id}", "", dumps(ours))
        check_same_job(loads(JobIdentity, first), ours, self._where)

    @contextlib.contextmanager
    def _telling_who_is_here(self) -> Iterator[None]:
        done = threading.Event()

        def call() -> None:
            while not done.wait(0.3):
                with contextlib.suppress(AttributeError, RuntimeError):  # a plugin keeps its state otherwise
                    self._tell(self._status(self._handler._state_holder.state))

        thread = threading.Thread(target=call, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _status(self, state: Any) -> str:
        hosts, least, most = (
            [node.addr for node in state.participants],
            self._settings.min_nodes,
            self._settings.max_nodes,
        )
        if state.complete:
            return (
                f"the job at {self._where} has its {len(hosts)} nodes; waiting for a place"
                if self._is_outside(state)
                else ""
            )
        wanted = f"missing: {least - len(hosts)}" if len(hosts) < least else "last call for more"
        return f"{len(hosts)} of {most} nodes at {self._where}; here: {listing(hosts, 8)}; {wanted}"

    def _is_outside(self, state: Any) -> bool:
        return self._handler._this_node not in state.participants

    def _shorten_last_call(self) -> None:
        """Half a minute's wait for latecomers suits the first round, not a job that has just lost a node."""
        if "last_call_timeout" not in self._settings.conf:
            with contextlib.suppress(AttributeError):
                self._handler._settings.timeout._last_call = _LAST_CALL_WHEN_REGROUPING

    def nodes_waiting(self) -> int:
        return int(self._handler.num_nodes_waiting())

    def close(self, *, job_is_over: bool) -> None:
        self._ranks_store = None
        if job_is_over and self._handler:
            with contextlib.suppress(elastic.RendezvousError):
                state = getattr(getattr(self._handler, "_state_holder", None), "state", None)
                has_spares = self.nodes_waiting() or getattr(state, "redundancy_list", None)
                self._handler.shutdown()
                if has_spares and self.hosts_store:
                    time.sleep(2)  # they look once a second
