"""`--dry-run`: what would be started, and how, without running the script."""

import os
import shlex
import socket

from ..console.layout import Route
from ..job import ranks
from ..job.spec import STDERR, STDOUT, JobSpec, Member, Placement
from .node import Node


def describe(spec: JobSpec) -> str:
    node, rendezvous = Node(spec), spec.rendezvous
    try:  # the only way to know whether a warm start is safe is to try the imports
        node.starter.begin([Route(STDOUT), Route(STDERR)])
        node.starter.finish()
    finally:
        node.close()
    members = [Member(socket.gethostname(), spec.nproc, spec.role)] * rendezvous.max_nodes
    placement = Placement(members, rendezvous.node_rank, rendezvous.host, rendezvous.port)
    lines = [f"# start: {node.starter.start}", *(f"# warning: {warning}" for warning in spec.warnings)]
    if rendezvous.backend:
        lines.append(
            f"# {rendezvous.backend} rendezvous: shown as node {rendezvous.node_rank} of {len(members)} of this size"
        )
    if not rendezvous.port or rendezvous.backend not in ("", "static"):
        placement.master_port = 0
        lines.append("# MASTER_PORT=0 stands for a free port, chosen at the start")
    lines.append("# every rank")
    lines += [f"unset {key}" for key, value in spec.environment.items() if value is None]
    lines += [f"{key}={shlex.quote(value)}" for key, value in ranks.job_variables(spec, os.environ).items()]
    for local_rank in range(spec.nproc):
        variables = ranks.rank_variables(spec, placement, local_rank)
        cpus = f", on CPUs {','.join(map(str, spec.devices.cpus[local_rank]))}" if spec.devices.cpus else ""
        lines.append(f"# rank {variables['RANK']}{cpus}")
        lines.append(" ".join(f"{key}={shlex.quote(value)}" for key, value in variables.items()))
        lines.append(shlex.join(ranks.command(spec.program, local_rank)))
    return "\n".join(lines)
