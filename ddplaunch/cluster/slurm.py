"""The Slurm job and the step that started this launcher: their shape, and what we ask of scontrol."""

import hashlib
import os
import re
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ..errors import LaunchError
from ..protocol.cluster import SlurmJob
from ..reaper import linux
from ..words import count

# A step's port lies below the kernel's range for outgoing connections, and clear of torch's 29400 and 29500.
_FIRST_PORT, _PORTS = 15000, 14000
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script and interactive shells run as such steps


@dataclass(frozen=True)
class SlurmStep:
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
    """Return the first name in Slurm's short form: `gpu[07-09,12],big1` gives gpu07."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", host_list).split(",")[0]


def _is_in_interactive_shell(environment: Mapping[str, str]) -> bool:
    """True under `srun --pty`. A step that is started from there inherits SLURM_PTY_PORT, but not the terminal."""
    task = environment.get("SLURM_TASK_PID", "")
    if "SLURM_PTY_PORT" not in environment:
        return False
    return not task.isdigit() or linux.has_terminal(int(task)) or linux.has_terminal(os.getpid())


def current_step(environment: Mapping[str, str]) -> SlurmStep | None:
    """Return our step. There is none outside srun, nor under `srun --pty`, which starts nothing on the other nodes."""
    try:
        job, step = int(environment["SLURM_JOB_ID"]), int(environment["SLURM_STEP_ID"])
        nodes, node_rank = int(environment["SLURM_STEP_NUM_NODES"]), int(environment["SLURM_NODEID"])
        tasks, hosts = int(environment.get("SLURM_STEP_NUM_TASKS", nodes)), environment["SLURM_STEP_NODELIST"]
    except (KeyError, ValueError):
        return None
    if not 0 <= step < _FIRST_SPECIAL_STEP or _is_in_interactive_shell(environment):
        return None
    port = _FIRST_PORT + (job * 37 + step) % _PORTS
    return SlurmStep(nodes, node_rank, tasks, first_host(hosts), port, f"slurm-{job}.{step}")


def address_of(node_name: str) -> str:
    """Return a name or address that reaches the node. Slurm's name for it need not be a host name."""
    with suppress(OSError):
        socket.getaddrinfo(node_name, None)
        return node_name
    with suppress(LaunchError):
        return _shown("node", node_name).get("NodeAddr", node_name)
    return node_name


def current_job(environment: Mapping[str, str], command: Sequence[str]) -> SlurmJob | None:
    job, requeues = environment.get("SLURM_JOB_ID", ""), environment.get("SLURM_RESTART_COUNT", "")
    array, task = environment.get("SLURM_ARRAY_JOB_ID", ""), environment.get("SLURM_ARRAY_TASK_ID", "")
    if not job.isdecimal():
        return None
    if array.isdecimal() and task.isdecimal():  # the last task has the array's own id, which stands for all of them
        job = f"{array}_{task}"
    digest = hashlib.sha256(repr([environment.get("SLURM_CLUSTER_NAME"), *command]).encode()).hexdigest()
    return SlurmJob(job, int(requeues) if requeues.isdecimal() else 0, f"{job}-{digest[:12]}")


def _scontrol(*words: str) -> str:
    environment = os.environ | {"SLURM_TIME_FORMAT": "%s"}
    try:
        done = subprocess.run(
            ["scontrol", *words], capture_output=True, text=True, errors="replace", timeout=60, env=environment
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise LaunchError(f"scontrol failed: {error}") from None
    if done.returncode:
        raise LaunchError(f"scontrol failed: {(done.stderr or done.stdout).strip()[:200]}")
    return done.stdout


def _shown(kind: str, name: str) -> dict[str, str]:
    return dict(re.findall(r"(\w+)=(\S*)", _scontrol("show", kind, name)))


@dataclass(frozen=True)
class JobState:
    state: str
    may_requeue: bool
    ends_at: int  # seconds since the epoch; 0 if unknown


def job_state(job: str) -> JobState:
    shown = _shown("job", job)
    end, may_requeue = shown.get("EndTime", ""), "0" not in (shown.get("Requeue"), shown.get("BatchFlag"))
    return JobState(shown.get("JobState", ""), may_requeue, int(end) if end.isdecimal() else 0)


def requeue(job: str) -> None:
    """Put a running job back into the queue. Slurm itself would also requeue one that has just been cancelled."""
    if (state := job_state(job).state) not in ("RUNNING", ""):
        raise LaunchError(f"its state is {state}")
    _scontrol("requeue", job)
