"""What the core needs to know of the flags, and every time that it goes by."""

import math
import signal
from dataclasses import dataclass, field

from ..protocol.cluster import LOST_AFTER, SUSPECT_AFTER
from ..protocol.verdicts import Policy


@dataclass(frozen=True)
class Timings:
    """The core's intervals and time limits, in seconds."""

    look: float = 0.5
    look_in_trouble: float = 0.05
    same_keypress: float = 0.05  # `timeout` and sudo deliver one signal twice
    # Judging
    second_look: float = 0.3
    evidence: float = LOST_AFTER + 5  # so that a silent node is called lost, rather than judged without
    final_evidence: float = 7.0
    # Stopping
    first_look_at_files: float = 1.0
    after_save: float = 0.25  # for the rename, or the second file, that often follows a write
    further_saves: float = 1.0
    next_file: float = 3.0
    signal_arrives: float = 0.1
    mention_save: float = 0.3
    mention_wait: float = 1.5
    sweep: float = 15.0  # the keeper itself gives up on a process after 10 s
    output_after_signal: float = 1.0
    # What a successful script leaves behind
    mention_leftovers: float = 1.0
    idle_leftover: float = 5.0
    pausing_leftover: float = 30.0
    # GPUs
    first_gpu_answer: float = 10.0
    gpu_answer: float = 2.0
    gpu_check_in_stall: float = 5.0
    gpu_release_before_restart: float = 30.0
    gpu_release_at_end: float = 2.0
    # Several nodes
    heartbeat: float = 0.5
    summary: float = 5.0
    not_running: float = SUSPECT_AFTER  # a gap this long between our own ticks
    lost: float = LOST_AFTER
    withdrawal: float = 1.5
    farewell: float = 10.0  # for the gathering at which a node that was stopped between attempts tells the others
    gathering_status: float = 1.0  # nodes that arrive together need no commentary
    elastic_regathering: float = 60.0  # torch first waits out a lost node's keep-alive, and then calls for latecomers
    silent_agent: float = 900.0  # the limit before the nodes have gathered; the agent begins by importing torch


@dataclass(frozen=True)
class Rules:
    nproc: int
    policy: Policy = field(default_factory=Policy)
    max_restarts: int = 0
    restart_on_nan: bool = False
    requeue: bool = False
    shutdown_timeout: float = 30.0
    outwaits_saves: bool = True  # a growing save may outlast `shutdown_timeout`, unless the user has set that
    leftover_timeout: float = 3600.0
    exit_barrier_timeout: float = math.inf  # how long a node whose ranks have finished waits for the verdict
    stop_signals: list[int] = field(default_factory=lambda: [signal.SIGINT, signal.SIGTERM])
    ranks_are_groups: bool = False  # under --no-python, where a rank may be a wrapper that exits first
    has_gpus: bool = False
    has_agent: bool = False
    min_nodes: int = 1
    max_nodes: int = 1
    limits_regathering: bool = True  # False if the user has given the rendezvous a limit of its own
    timings: Timings = field(default_factory=Timings)


NEVER = math.inf
