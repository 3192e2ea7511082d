"""What nodes share, and what a supervisor and its agent, which talks to the other nodes, tell each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from .codec import Message
from .control import Answer, Request
from .observations import GpuFault, RankSummary, RankView
from .verdicts import Finding, Verdict

# A silent node is lost after this long: TCP can recover from ten seconds of loss, and the job ends within thirty.
LOST_AFTER = 15.0
SUSPECT_AFTER = 3.0


@dataclass(frozen=True)
class RendezvousSettings:
    backend: str = ""  # empty for one node on its own
    job_id: str = "none"
    host: str = "127.0.0.1"
    port: int = 0  # 0 picks a free one
    endpoint: str = ""  # --rdzv-endpoint as given, for torch's handlers
    min_nodes: int = 1
    max_nodes: int = 1
    node_rank: int = 0
    asked_rank: int | None = None  # a wish, for torch's backends, whose nodes are numbered once they have met
    local_addr: str = ""
    conf: Mapping[str, str] = field(default_factory=dict)
    serve_store: bool = True

    @property
    def meeting(self) -> str:
        """A text that is the same on all nodes of a job. It is empty for one node on its own."""
        return f"{self.job_id} {self.host} {self.port}" if self.backend else ""


@dataclass(frozen=True)
class SlurmJob:
    id: str  # the job's id as scontrol takes it
    requeues: int  # how often anyone has requeued the job so far
    key: str  # names this command in this job, and stays the same after a requeue


@dataclass
class Member:
    """What a node says of itself when it joins an attempt."""

    host: str
    size: int  # its number of ranks
    role: str
    attempt: int = 0
    restarts: int = 0
    hosts_store: bool = False
    address: str = ""  # node 0 of a dynamic rendezvous gives the address and port of the ranks' store
    port: int = 0
    is_leaving: bool = False  # the node was stopped between attempts, and has come only to say so


class Placement(Message):
    """This node's place in one attempt."""

    members: list[Member]  # only node 0 has every host; the others have their own, node 0's and the store's
    node_rank: int
    master_addr: str
    master_port: int

    @property
    def attempt(self) -> int:
        return max(member.attempt for member in self.members)

    @property
    def restarts(self) -> int:
        """The number of attempts that followed a failure, rather than a change of nodes."""
        return max(member.restarts for member in self.members)

    @property
    def world_size(self) -> int:
        return self.first_rank(len(self.members))

    @property
    def store_node(self) -> int | None:
        return next((node for node, member in enumerate(self.members) if member.hosts_store), None)

    def first_rank(self, node_rank: int) -> int:
        return sum(member.size for member in self.members[:node_rank])

    def ranks_of(self, node_rank: int) -> range:
        return range(self.first_rank(node_rank), self.first_rank(node_rank + 1))


class NodeView(Message):
    """One node's ranks. The summaries are always there; the rest of their views only when it has changed."""

    summaries: list[RankSummary]
    details: list[RankView] | None = None  # empty while there is nothing of note
    answered: int = 0  # the latest request for evidence that this view takes into account
    gpu_faults: list[GpuFault] = field(default_factory=list)
    failure_order: int = 0  # 1 for the first node to publish a failure, 2 for the next; 0 without one
    asks_to_leave: bool = False  # its ranks have finished, and its --exit-barrier-timeout is over

    @property
    def has_failure(self) -> bool:
        return any(view.failed or (view.ending and view.ending.code) for view in self.details or [])

    def views(self, earlier: Sequence[RankView]) -> list[RankView]:
        known = {view.rank: vars(view) for view in (earlier if self.details is None else self.details)}
        views = [RankView(**known.get(summary.rank, {}) | vars(summary)) for summary in self.summaries]
        for view in views:
            view.failure_order, view.gpu_faults = self.failure_order, self.gpu_faults if view is views[0] else []
        return views


# ---- Both ways. The agent passes these on to all nodes.


class EvidenceRequest(Message):
    """Node 0's call for fresh evidence from every rank."""

    number: int = 0
    final: bool = False  # the verdict stands, so stacks may be taken by force
    suspect: int | None = None
    explains: bool = False  # with the ranks' histories


class Released(Message):
    """All the finished nodes that node 0 has let go before the decision."""

    nodes: list[int]


class Decision(Message):
    """How the attempt ends. Sent to the agent it is a proposal; the first that any node makes comes back to all."""

    verdict: Verdict
    next: Literal["end", "restart", "regroup"] = "end"  # regroup: because nodes came or went
    lost: int = 0  # nodes that will not sign off


# ---- For commands and warnings. These go past the core and its journal.


class Inquiry(Message):
    """A command's question to every node, the asking one too."""

    number: int
    request: Request
    patience: float
    box: str = ""  # the store's key for the replies, chosen by the agent


class Reply(Message):
    box: str
    number: int
    answer: Answer | None  # None if the answer is too large


class Replies(Message):
    number: int
    answers: list[str]  # as JSON, by node; empty for one that gave none


class Announcement(Message):
    finding: Finding


@dataclass
class Notice:
    """An `Inquiry` or an `Announcement` as it lies in the store."""

    serial: int
    message: Message


# ---- To the agent, besides this node's `NodeView`


class Join(Message):
    rendezvous: RendezvousSettings
    member: Member
    debug_log: str


class Heartbeat(Message):
    """The supervisor's sign of life. Without it the agent falls silent too, so a frozen supervisor counts as lost."""

    is_suspended: bool = False  # by Ctrl-Z, so none will follow


class Leave(Message):
    """This node's ranks are gone."""

    patience: float  # how long a node that serves a store waits for the others
    lost: int  # the number of nodes that will not sign off
    job_is_over: bool
    restarts: bool  # the agent then stays until every node has stopped its ranks


# ---- From the agent, besides the `Placement`


class InTouch(Message):
    """The agent's sign of life."""


class GatheringStatus(Message):
    text: str
    fix: str = ""  # for the last screen, should the nodes never meet


class JoinRefused(Message):
    """This launcher cannot run as it was asked to."""

    why: str
    exit_code: int


class NodesDidNotGather(Message):
    why: str


class JobIsOver(Message):
    """The job ended while this node waited as a spare."""


class PeerViews(Message):
    """A message to node 0 with the other nodes' views that have changed."""

    nodes: dict[int, NodeView]


class NodesSilent(Message):
    nodes: list[int]
    hosts: list[str]


class Newcomer(Message):
    """A further node waits to join, and the job has room for it."""


class StoreLost(Message):
    why: str


class RoundOver(Message):
    """The agent has finished with this attempt, and can take the next `Join`."""
