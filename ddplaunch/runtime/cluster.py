"""What the supervisor needs from its peers, and the case of having none."""

import contextlib
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..cluster import addresses
from ..job.spec import JobSpec, Member, Placement
from ..protocol.observations import RankView
from ..protocol.verdicts import Verdict
from .keeper_link import Child


@dataclass
class Decision:
    verdict: Verdict
    next: str = "end"  # or "restart" after a failure, or "regroup" because nodes came or went
    lost: int = 0  # nodes that will not sign off


@dataclass
class Inquiry:
    """The judging node's call for evidence from every rank."""

    number: int = 0
    final: bool = False  # the verdict stands, so stacks may be taken by force
    suspects: list[int] = field(default_factory=list)


class Cluster:
    """One node on its own: it judges, and whatever it proposes is decided."""

    def __init__(self, spec: JobSpec) -> None:
        self.spec = spec
        self.placement: Placement | None = None
        self.decision: Decision | None = None
        self.inquiry = Inquiry()
        self.listener: socket.socket | None = None  # for the store, where this node's supervisor must serve it
        self.has_news = False
        self._answered = 0

    @property
    def is_judge(self) -> bool:
        return self.placement is not None and self.placement.node_rank == 0

    def _new_round(self) -> None:
        self.placement, self.decision, self.inquiry, self._answered = None, None, Inquiry(), 0

    def join(self, attempt: int, restarts: int) -> None:
        """Sets `placement`, now or later; or `decision`, if there will be none."""
        self._new_round()
        rendezvous = self.spec.rendezvous
        self.listener = self.listener or addresses.listen(rendezvous.host, rendezvous.port)
        port = self.listener.getsockname()[1]
        self.listener.setblocking(False)
        with contextlib.suppress(OSError):
            while True:  # callers from the last attempt must not reach the new store
                self.listener.accept()[0].close()
        self.listener.setblocking(True)
        if not rendezvous.serve_store:
            self.listener.close()
            self.listener = None
        member = Member(socket.gethostname(), self.spec.nproc, self.spec.role)
        self.placement = Placement([member], 0, rendezvous.host, port, attempt, restarts)

    def share(self, views: Sequence[RankView], answered: int) -> None:
        """Offer this node's views to the judge, as of the inquiry of that number."""
        self._answered = answered

    def everyone(self, local: list[RankView]) -> list[RankView]:
        return local

    def inquire(self, *, final: bool = False, suspects: Sequence[int] = ()) -> None:
        self.inquiry = Inquiry(self.inquiry.number + 1, final, list(suspects))

    @property
    def is_answered(self) -> bool:
        return self._answered == self.inquiry.number > 0

    def propose(self, decision: Decision) -> None:
        self.decision = self.decision or decision

    def withdraw(self, verdict: Verdict, *, whole_job: bool) -> None:
        """This node stops, whatever the others do."""
        self.propose(Decision(verdict))

    def suspend(self, suspended: bool) -> None:
        """Tell the others that our silence is a Ctrl-Z."""

    def leave(self) -> None:
        """This node's processes are gone."""

    @property
    def services(self) -> list[Child]:
        """Processes that outlive an attempt."""
        return []
