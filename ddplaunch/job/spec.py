"""A job as the flags describe it, checked and frozen."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar, cast

from ..protocol.cluster import RendezvousSettings, SlurmJob

MOST_RANKS = 1024  # on one node
STDOUT, STDERR = 1, 2
EVERY_RANK = -1
Record = TypeVar("Record")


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
    rendezvous: RendezvousSettings = field(default_factory=RendezvousSettings)
    logs: Logs = Logs()
    devices: Devices = Devices()
    role: str = "default"
    start: str = "auto"
    probe: str = "full"
    debug_log: str = ""
    hang_timeout: float | None = None
    on_nan: str = "stop"
    nan_patience: int = 100
    trace_nan_from: int | None = None
    cpu: bool = False
    max_steps: int = 0
    smoke: bool = False
    checks: tuple[str, ...] = ()
    sandbox: bool = True  # whether --smoke and --check run in a sandbox
    real_ranks: int = 0  # how many ranks the user trains on, which a check does not; 0 if unknown
    gpus: int = 0  # how many GPUs --cpu shows; 0 means one for each rank
    rehearsal: str = ""  # in one of the runs that --smoke and --check make, its folder
    stops_at: list[str] = field(default_factory=list)  # the kinds of finding that stop the job
    allows: list[str] = field(default_factory=list)
    requires: list[str] = field(default_factory=list)
    terminal: str = ""  # the terminal that --debug prompts on
    debugpy: tuple[int, int] | None = None  # the rank and the port
    name: str = ""
    notify: tuple[str, ...] = ()
    restart_arguments: tuple[str, ...] = ()
    max_restarts: int = 0
    restart_on_nan: bool = False
    slurm_job: SlurmJob | None = None
    requeue: bool = False
    shutdown_timeout: float = 30.0
    outwaits_saves: bool = True  # a growing save may outlast `shutdown_timeout`, unless the user has set that
    leftover_timeout: float = 3600.0
    exit_barrier_timeout: float = math.inf
    stop_signals: list[int] = field(default_factory=list)
    tick: float = 0.5
    nccl_logs: bool = False
    report_path: str | None = None
    scratch_parent: str = ""  # under a command, the front's folder, which goes even if all are killed
    defers_failure: bool = False  # the front will show its last screen, after the command's own output
    warnings: tuple[str, ...] = ()  # found while checking the flags

    @property
    def requeues(self) -> int:
        """How often Slurm has requeued the job. To the script, each time is one more restart."""
        return self.slurm_job.requeues if self.slurm_job else 0

    def passed_to(self, kind: type[Record], **others: Any) -> Record:
        """Build a record of that kind, whose fields get the flags of the same names."""
        names = {target.name for target in fields(cast(Any, kind))}
        return kind(**{name: value for name, value in vars(self).items() if name in names} | others)
