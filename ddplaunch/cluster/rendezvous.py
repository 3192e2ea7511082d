"""What both ways of gathering nodes share: their result, their errors, and reaching torch's store."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol, TypeVar

from torch.distributed import TCPStore

from ..errors import LaunchError
from ..protocol.cluster import GatheringStatus, Member
from . import addresses
from .reach import PATIENCE, Knock, knock
from .shared_state import SharedState
from .store import open_server

Result = TypeVar("Result")
Tell = Callable[[GatheringStatus], None]

STORE_TIMEOUT = timedelta(seconds=60)
POLL = 0.05
# torch raises its own kinds of RuntimeError for whatever goes wrong with a store.
STORE_ERRORS = (RuntimeError, OSError)


class Refused(LaunchError):
    """This launcher's flags do not fit the job that it found."""

    def __init__(self, why: str, fix: str = "") -> None:
        super().__init__(f"{why}; {fix}" if fix else why)
        self.why = why


class NotGathered(Exception):
    """The other nodes did not come."""


class JobOver(Exception):
    """The job ended while this node waited as a spare."""


@dataclass
class Gathered:
    shared: SharedState
    members: list[Member]
    master_addr: str
    master_port: int


@dataclass
class JobIdentity:
    job_id: str
    nnodes: str
    token: str = ""  # of the launcher that serves the store
    attempt: int = 0


class Rendezvous(Protocol):
    hosts_store: bool

    def gather(self, member: Member) -> Gathered: ...

    def nodes_waiting(self) -> int: ...

    def close(self, *, job_is_over: bool) -> None: ...


def serve(host: str, port: int) -> Any:
    """On every interface, and with no authentication, as torchrun does."""
    return open_server(addresses.listen(host, port, everywhere=True), timeout=STORE_TIMEOUT)


def within(seconds: float, work: Callable[[], Result]) -> Result | None:
    """A store's client waits for ever on a port where something else is listening."""
    results: list[Result] = []

    def run() -> None:
        try:
            results.append(work())
        except STORE_ERRORS:
            return

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    return results[0] if results else None


def connect(host: str, port: int, patience: float = PATIENCE) -> tuple[Any, Knock]:
    """A client, or None and why no store answers there."""
    found = knock(host, port, patience)
    if found.outcome != "open":
        return None, found
    options = {"is_master": False, "wait_for_workers": False, "timeout": timedelta(seconds=3)}
    store = within(5, lambda: TCPStore(found.address, port, **options))
    if store is None:
        return None, Knock("stranger", found.address)
    store.set_timeout(STORE_TIMEOUT)
    return store, found


def check_same_job(theirs: JobIdentity, ours: JobIdentity, where: str) -> None:
    if theirs.job_id != ours.job_id:
        raise Refused(
            f"the job at {where} has the id {theirs.job_id!r}, and ours is {ours.job_id!r}",
            "give all nodes of a job one --rdzv-id, and each job a port of its own",
        )
    if theirs.nnodes != ours.nnodes:
        raise Refused(f"the job at {where} has --nnodes {theirs.nnodes}, and this launcher has {ours.nnodes}")
