"""A job as the flags describe it, checked and frozen."""

from collections.abc import Mapping
from dataclasses import dataclass, field

MOST_RANKS = 1024  # on one node
STDOUT, STDERR = 1, 2
EVERY_RANK = -1


@dataclass(frozen=True)
class Program:
    kind: str  # "script", "module", "executable" or "run_path"
    target: str
    arguments: tuple[str, ...]
    python: str


@dataclass(frozen=True)
class Logs:
    directory: str | None = None
    redirects: Mapping[int, int] = field(default_factory=dict)  # local rank or EVERY_RANK -> STDOUT | STDERR
    tee: Mapping[int, int] = field(default_factory=dict)
    shown_ranks: frozenset[int] = frozenset()  # empty for all
    filters: Mapping[int, tuple[str, ...]] = field(default_factory=dict)  # by stream
    prefix: bool | None = None  # None: only on a terminal
    template: str = ""
    events: bool = False


@dataclass(frozen=True)
class RendezvousSettings:
    backend: str = ""  # empty for one node on its own
    job_id: str = "none"
    host: str = "127.0.0.1"
    port: int = 0  # 0 picks a free one
    endpoint: str = ""  # as given, for torch's handlers
    min_nodes: int = 1
    max_nodes: int = 1
    node_rank: int = 0
    local_addr: str = ""
    conf: Mapping[str, str] = field(default_factory=dict)
    serve_store: bool = True


@dataclass(frozen=True)
class Devices:
    """The GPUs that the ranks will see, in CUDA's order."""

    entries: tuple[str, ...] = ()  # as a mask names them
    uuids: tuple[str, ...] = ()  # where NVML knows them
    mask_variable: str = "CUDA_VISIBLE_DEVICES"
    virtual_local_rank: bool = False
    set_device: bool = False
    cpus: tuple[tuple[int, ...], ...] = ()  # for each local rank, under --numa-binding


@dataclass(frozen=True)
class JobSpec:
    program: Program
    nproc: int
    environment: Mapping[str, str | None] = field(default_factory=dict)  # changes; None unsets
    rendezvous: RendezvousSettings = RendezvousSettings()
    logs: Logs = Logs()
    devices: Devices = Devices()
    role: str = "default"
    start: str = "auto"
    probe: str = "full"
    debug_log: str = ""
    hang_timeout: float | None = None
    on_nan: str = "stop"
    nan_patience: int = 100
    max_restarts: int = 0
    restart_on_nan: bool = False
    shutdown_timeout: float = 30.0
    outwaits_saves: bool = True  # past that timeout, which the user has not set
    stop_signals: tuple[int, ...] = ()
    tick: float = 0.5
    nccl_logs: bool = False
    report_path: str | None = None
    warnings: tuple[str, ...] = ()  # found while checking the flags


@dataclass
class Member:
    host: str
    size: int
    role: str


@dataclass
class Placement:
    """This node's place in one attempt."""

    members: list[Member]
    node_rank: int
    master_addr: str
    master_port: int
    attempt: int = 0
    restarts: int = 0  # attempts that followed a failure, rather than a change of nodes

    def first_rank(self, node_rank: int) -> int:
        return sum(member.size for member in self.members[:node_rank])

    @property
    def world_size(self) -> int:
        return self.first_rank(len(self.members))
