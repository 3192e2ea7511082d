"""Gathers nodes through torch's rendezvous handlers: c10d, etcd and plugins."""

import contextlib
import os
import socket
import threading
import time
from concurrent.futures import Future, wait
from dataclasses import replace
from datetime import timedelta
from typing import Any

from torch.distributed import PrefixStore
from torch.distributed.elastic import rendezvous as elastic
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

from ..protocol.cluster import GatheringStatus, Member, RendezvousSettings
from ..protocol.codec import dumps, loads
from ..words import listing
from . import addresses, reach, rendezvous
from .order import Arrival, in_order
from .rendezvous import Gathered, JobIdentity, JobOver, NotGathered, Refused, Tell, check_same_job, connect, serve
from .shared_state import SharedState

_DEFAULT_JOIN_TIMEOUT = 600.0
_LAST_CALL_WHEN_REGROUPING = timedelta(seconds=5)
_OWNER_KEY = "ddplaunch/owner"
_KNOCK_EVERY, _TELL_EVERY = 1.0, 0.3


def _handler_for(settings: RendezvousSettings, **conf: object) -> Any:
    place = settings.backend, settings.endpoint, settings.job_id, settings.min_nodes, settings.max_nodes
    parameters = elastic.RendezvousParameters(*place, settings.local_addr or None, **{**settings.conf, **conf})
    try:
        return get_rendezvous_handler(parameters)
    except socket.gaierror:  # torch looks up this host's own name, to tell whether it is to serve the rendezvous
        if conf:
            raise
        found = reach.knock(settings.host, settings.port)
        return _handler_for(settings, is_host=found.outcome == "refused" and addresses.is_own(found.address))


def _open_handler(settings: RendezvousSettings, opened: Future[Any]) -> None:
    while not opened.done():
        try:
            opened.set_result(_handler_for(settings))
        except elastic.RendezvousConnectionError:  # the endpoint's host may start later than torch waits
            time.sleep(1)
        except Exception as error:  # `_connect` raises it again
            opened.set_exception(error)


class DynamicRendezvous:
    """The `Rendezvous` of torch's handlers. One thread calls it; a second reports while that one waits in torch."""

    def __init__(self, settings: RendezvousSettings, tell: Tell) -> None:
        self._settings, self._tell = settings, tell
        self._where = settings.endpoint or addresses.with_port(settings.host, settings.port)
        self._handler: Any = None
        self._ranks_store: Any = None
        self._listening: GatheringStatus | None = None  # looked up once, since it asks the name server
        self._is_tcp = settings.backend == "c10d" and settings.conf.get("store_type", "tcp") == "tcp"
        self.hosts_store = False
        # Without this, the handler would hand the ranks one store for all attempts, stale keys included.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"

    def gather(self, member: Member) -> Gathered:
        self._ranks_store = None
        try:
            if self._handler is None:
                self._connect()
            with rendezvous.repeating(_TELL_EVERY, self._tell_who_is_here):
                found = self._handler.next_rendezvous()
        except elastic.RendezvousClosedError:
            raise Refused(f"the job {self._settings.job_id!r} at {self._where} is over; use a new --rdzv-id") from None
        except elastic.RendezvousError as error:
            if type(error).__name__ == "RendezvousGracefulExitError":
                raise JobOver from None
            why = f"{type(error).__name__} {error}".strip()
            raise NotGathered(f"the rendezvous at {self._where} failed: {why}") from None
        self._shorten_last_call()
        self._meeting_store = found.store  # a store in Python, as etcd's is, loses its methods once unreferenced
        shared = self._take_place(PrefixStore("ddplaunch", found.store), found.rank, found.world_size, member.host)
        member = replace(member, hosts_store=self.hosts_store)
        if shared.node == 0:
            shared.open()
            address = self._settings.local_addr or addresses.address_towards(self._settings.host)
            self._ranks_store = serve(address, 0)
            member.address, member.port = address, self._ranks_store.port
            if not self._settings.serve_store:
                self._ranks_store = None
        shared.introduce(member)
        members = shared.tell_shape() if shared.node == 0 else shared.hear_shape()
        return Gathered(shared, members, members[0].address, members[0].port)

    def _take_place(self, store: Any, torchs_rank: int, nodes: int, host: str) -> SharedState:
        """Number the nodes anew, since torch sorts their addresses as text. torch's first node does it for all."""
        store.set(f"arrival/{torchs_rank}", dumps(Arrival(host, self._settings.asked_rank)))
        if torchs_rank == 0:
            arrivals = store.multi_get([f"arrival/{rank}" for rank in range(nodes)])
            order = in_order([loads(Arrival, arrival) for arrival in arrivals])
            store.multi_set([f"place/{rank}" for rank in order], [str(node) for node in range(nodes)])
        return SharedState(store, int(store.get(f"place/{torchs_rank}")), nodes)

    def _connect(self) -> None:
        settings = self._settings
        deadline = time.monotonic() + float(settings.conf.get("join_timeout", _DEFAULT_JOIN_TIMEOUT))
        self._tell(GatheringStatus(f"waiting for the rendezvous at {self._where}"))
        # The handler is opened in a thread, since torch is silent while it tries, and waits for ever on a foreign port.
        opened: Future[Any] = Future()
        threading.Thread(target=_open_handler, args=(settings, opened), daemon=True).start()
        while not wait([opened], _KNOCK_EVERY).done:
            if self._is_tcp:
                self._tell(self._why_unreached())
            if time.monotonic() > deadline and not opened.done():
                raise NotGathered("the nodes did not gather in time")
        try:
            self._handler = opened.result()
        except (ValueError, ImportError) as error:
            raise Refused(f"--rdzv-backend {settings.backend}: {error}") from None
        if self._is_tcp:
            self._check_owner()

    def _why_unreached(self) -> GatheringStatus:
        host, port = self._settings.host, self._settings.port
        _, found = connect(host, port)
        status = reach.waiting_for("the rendezvous", host, port, found)
        if found.outcome == "refused" and addresses.is_own(found.address):
            advice = "If this launcher is to serve it, pass --rdzv-conf is_host=1."
            status.fix = f"{found.address} is this machine. {advice}"
        return status

    def _check_owner(self) -> None:
        """Refuse a store that another job's launcher serves, since it will end with that job."""
        settings = self._settings
        self.hosts_store = addresses.is_listening_on(settings.port)
        store, _ = connect(settings.host, settings.port)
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

    def _tell_who_is_here(self) -> None:
        settings = self._settings
        with contextlib.suppress(AttributeError, RuntimeError):  # a plugin keeps its state otherwise
            state = self._handler._state_holder.state
            status = GatheringStatus(self._status(state))
            if self.hosts_store and not state.complete and len(state.participants) < settings.min_nodes:
                self._listening = self._listening or reach.listening("this node", settings.host, settings.port)
                status = GatheringStatus(f"{status.text}; {self._listening.text}", self._listening.fix)
            self._tell(status)

    def _status(self, state: Any) -> str:
        hosts = [node.addr for node in state.participants]
        if state.complete:
            is_spare = self._handler._this_node not in state.participants
            return f"the job at {self._where} has its {len(hosts)} nodes; waiting for a place" if is_spare else ""
        missing = self._settings.min_nodes - len(hosts)
        wanted = f"missing: {missing}" if missing > 0 else "last call for more"
        return f"{len(hosts)} of {self._settings.max_nodes} nodes at {self._where}; here: {listing(hosts, 8)}; {wanted}"

    def _shorten_last_call(self) -> None:
        """Wait less for latecomers from now on: torch's half minute is too long for a job that has just lost a node."""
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
                    time.sleep(2)  # so that the spare nodes, which look once a second, see that the job is over
