"""`ddplaunch [flags] COMMAND...`: from the flags to a run of the front."""

import functools
import os
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import click

from ..errors import LaunchError
from ..handover import advice
from ..handover.front import Front
from ..handover.order import VARIABLE, Order
from ..origins import OWN_FOLDER
from ..runtime.terminal import terminal_restored
from .build import build_spec

_SHOWN_GPUS = 2
# These flags are checked against the ranks, which the command has yet to ask for.
_OF_THE_RANKS = ("debugpy", "numa_binding", "nccl_p2p", "nnodes", "virtual_local_rank")


def _supervisor_command() -> list[str]:
    """Return the command that runs a supervisor on our own sys.path, whatever environment the command activates."""
    path = [os.path.dirname(OWN_FOLDER.rstrip(os.sep)), *filter(None, sys.path)]
    code = f"import sys; sys.path[:] = {path!r}; from ddplaunch.cli.main import main_for_launcher as main; main()"
    return [sys.executable, "-I", "-S", "-c", code]


def run_command(flags: Mapping[str, Any], command: Sequence[str]) -> int:
    if VARIABLE in os.environ:
        raise LaunchError("ddplaunch is in front of a command that runs ddplaunch in front of another; keep only one")
    spec = build_spec({**flags, **dict.fromkeys(_OF_THE_RANKS), "no_python": True, "standalone": True}, command)
    if flags["dry_run"]:
        click.echo(f"# its ranks are known only when it runs, and are then taken over\n{advice.shown(command)}")
        return 0
    gpus = flags["nproc"] if isinstance(flags["nproc"], int) else len(flags["gpus"] or ()) or _SHOWN_GPUS
    order = Order(
        supervisor=_supervisor_command(),
        words=sys.argv[1:],
        folder=os.getcwd(),
        had_python_path=bool(os.environ.get("PYTHONPATH")),
        terminal=spec.terminal,
        chosen_gpus=list(spec.devices.entries) if flags["gpus"] else [],
        shown_gpus=gpus if spec.cpu else 0,
        is_rehearsal=bool(spec.smoke or spec.checks),
    )
    if order.is_rehearsal:
        from ..handover.rehearsing import first_job
        from ..rehearsal.conductor import rehearse

        return rehearse(spec, functools.partial(first_job, spec, order, command))
    started = time.time()
    with terminal_restored():
        result = Front(spec, order).run(command, {})
    from ..handover.last_screen import conclude

    return conclude(spec, result, started)
