"""`--dry-run`: what would be started, and how, without running the script."""

import math
import os
import shlex
import socket
import time

from ..console.layout import Route
from ..core import events
from ..core.commands import Sweep
from ..core.rules import Timings
from ..job import ranks
from ..job.spec import STDERR, STDOUT, JobSpec
from ..masking import mask_command, mask_text
from ..protocol.cluster import Member, Placement
from ..runs.report import Start
from .loop import Loop
from .ranks.keeper_client import KeeperClient
from .ranks.starter import Starter
from .reporting.output import Output
from .signals import listen_for_signals
from .sockets import make_scratch


def _try_imports(spec: JobSpec) -> Start:
    """Run the imports, which is the only way to know whether a warm start is safe."""
    loop = Loop(lambda text: output.warn(text, text))
    listen_for_signals(loop, spec.stop_signals)
    output: Output = Output(spec, loop)
    keeper = KeeperClient(loop, make_scratch(), output.warn)
    starter = Starter(spec, loop, keeper, output)
    starter.prepare([Route(STDOUT), Route(STDERR)])
    while not loop.wait(math.inf):  # it has settled, or we are told to go
        pass
    starter.abandon()
    keeper.sweep(Sweep(1, "all"))
    limit = time.monotonic() + Timings.sweep
    while not any(isinstance(event, events.Swept | events.Tick) for event in loop.wait(limit)):
        pass
    return starter.start


def describe(spec: JobSpec) -> str:
    start, rendezvous = _try_imports(spec), spec.rendezvous
    members = [Member(socket.gethostname(), spec.nproc, spec.role)] * rendezvous.max_nodes
    placement = Placement(members, rendezvous.node_rank, rendezvous.host, rendezvous.port)
    lines = [f"# start: {start}", *(f"# warning: {warning}" for warning in spec.warnings)]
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
        lines.append(shlex.join(mask_command(ranks.command(spec.program, local_rank))))
    return mask_text("\n".join(lines))
