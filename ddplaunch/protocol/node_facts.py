"""Facts about the nodes of a job and about Slurm. render/nodes.py has their words."""

from typing import Literal

from .observations import Fact


class NotMet(Fact):
    """The job has ended while the nodes were gathering."""

    status: str  # empty if the cause has said it
    fix: str


class NoRestartOnLostGpu(Fact):
    hosts: list[str]


class TimeLimitNear(Fact):
    pass


Requeueing = Literal[
    "yes", "no_warning", "stopped", "finished", "exited_with_0", "failed", "no_progress", "began_again"
]


class Requeue(Fact):
    """Whether the job goes back into the queue, or else why not."""

    job: str
    outcome: Requeueing
