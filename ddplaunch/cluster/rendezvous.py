"""What both ways of gathering nodes share: their result, their errors, and reaching torch's store."""

import contextlib
import threading
from collections.abc import Callable, Iterator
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
    token: str = ""  # random; tells the launcher that serves the store from any other
    attempt: int = 0


class Rendezvous(Protocol):
    """Gathers the nodes, once for each attempt. `gather` blocks, and reports through a `Tell` while it waits."""

    hosts_store: bool

    def gather(self, member: Member) -> Gathered: ...

    def nodes_waiting(self) -> int: ...

    def close(self, *, job_is_over: bool) -> None: ...


def serve(host: str, port: int) -> Any:
    """Serve a store on every interface, with no authentication, as torchrun does."""
    return open_server(addresses.listen(host, port, everywhere=True), timeout=STORE_TIMEOUT)


def within(seconds: float, work: Callable[[], Result]) -> Result | None:
    """Return the work's result, or None if it fails or is late. A store's client waits for ever on a foreign port."""
    results: list[Result] = []

    def run() -> None:
        with contextlib.suppress(*STORE_ERRORS):
            results.append(work())

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    return results[0] if results else None


@contextlib.contextmanager
def repeating(interval: float, work: Callable[[], None]) -> Iterator[None]:
    """Call `work` from another thread at this interval, for as long as the block runs."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(interval):
            work()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def connect(host: str, port: int, patience: float = PATIENCE) -> tuple[Any, Knock]:
    """Return a client of the store there, or None, and how the port has answered."""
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
