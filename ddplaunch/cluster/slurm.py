"""The job's shape, read from the Slurm step that started this launcher."""

import os
import re
import socket
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from ..errors import LaunchError
from ..reaper import linux
from ..words import count

# Below the kernel's range for outgoing connections, and clear of 29400 and 29500.
_FIRST_PORT, _PORTS = 15000, 14000
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script and interactive shells run as such steps


@dataclass(frozen=True)
class Step:
    nodes: int
    node_rank: int
    tasks: int
    first_host: str
    port: int
    job_id: str

    def require_one_task_a_node(self) -> None:
        if self.tasks > self.nodes:
            raise LaunchError(
                f"srun started {self.tasks} tasks on {count(self.nodes, 'node')}, but ddplaunch starts "
                "the ranks itself: use srun --ntasks-per-node=1 (or --standalone, for a separate job in each task)"
            )


def first_host(host_list: str) -> str:
    """The first name in Slurm's short form: `gpu[07-09,12],big1` gives gpu07."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", host_list).split(",")[0]


def _is_in_interactive_shell(environment: Mapping[str, str]) -> bool:
    """The variable alone cannot tell: a step that is started from such a shell inherits it, but not the terminal."""
    task = environment.get("SLURM_TASK_PID", "")
    if "SLURM_PTY_PORT" not in environment:
        return False
    return not task.isdigit() or linux.has_terminal(int(task)) or linux.has_terminal(os.getpid())


def current_step(environment: Mapping[str, str]) -> Step | None:
    """None outside srun, and in a shell that `srun --pty` opened: nothing runs on the other nodes then."""
    try:
        job, step = int(environment["SLURM_JOB_ID"]), int(environment["SLURM_STEP_ID"])
        nodes, node_rank = int(environment["SLURM_STEP_NUM_NODES"]), int(environment["SLURM_NODEID"])
        tasks, hosts = int(environment.get("SLURM_STEP_NUM_TASKS", nodes)), environment["SLURM_STEP_NODELIST"]
    except (KeyError, ValueError):
        return None
    if not 0 <= step < _FIRST_SPECIAL_STEP or _is_in_interactive_shell(environment):
        return None
    return Step(
        nodes, node_rank, tasks, first_host(hosts), _FIRST_PORT + (job * 37 + step) % _PORTS, f"slurm-{job}.{step}"
    )


def address_of(node_name: str) -> str:
    """Slurm's name for a node need not be a host name."""
    with suppress(OSError):
        socket.getaddrinfo(node_name, None)
        return node_name
    with suppress(OSError, subprocess.SubprocessError):
        shown = subprocess.run(["scontrol", "show", "node", node_name], capture_output=True, text=True, timeout=20)
        if found := re.search(r"NodeAddr=(\S+)", shown.stdout):
            return found[1]
    return node_name
