"""`doctor`."""

import copy
import os
import shlex
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from ...errors import LaunchError
from ...gpu.devices import Visible, parse_selection
from ...job.checks import find_executable
from ...render import tables
from .. import values
from ..options import GROUPS
from .base import command, print_json

if TYPE_CHECKING:
    from ...gpu.doctor import Diagnosis
    from ...protocol.cluster import RendezvousSettings


def _flags_of_a_job() -> list[click.Option]:
    """Copy a job's flags without their variables: PET_NNODES must not make a plain `doctor` wait for other nodes."""
    for_nccl = [option for option in GROUPS["GPUs and NCCL"] if str(option.name).startswith("nccl")]
    for_ranks = [option for option in GROUPS["What to run"] if option.name == "nproc"]
    options: list[click.Option] = [copy.copy(option) for option in (*GROUPS["Several nodes"], *for_ranks, *for_nccl)]
    for option in options:
        option.envvar = None
    return options


def command_with(typed: list[str], further: list[str]) -> str:
    """The job's command, from the doctor's own flags."""
    replaced = {"--timeout", *further[:1]}
    kept, words = [], iter(typed)
    for word in words:
        flag, equals, _ = word.partition("=")
        if flag.replace("_", "-") not in replaced:
            kept.append(word)
        elif not equals and flag.replace("_", "-") in ("--timeout", "--nccl-ifname"):
            next(words)
    return shlex.join(["ddplaunch", *(word for word in kept if word != "--json"), *further, "train.py"])


def _examine_nodes(
    rendezvous: "RendezvousSettings",
    visible: Visible,
    python: str,
    timeout: float,
    flags: Mapping[str, Any],
    srun: str,
) -> "Diagnosis":
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or its store comments on every connection
    from ...cluster.doctor import DoctorRequest, examine_nodes
    from ...gpu.doctor import transport_for
    from ..hardware import environment_from

    backend, gpus = transport_for(visible)
    nproc = min(flags["nproc"], gpus) if isinstance(flags["nproc"], int) else gpus
    changes = environment_from(flags, visible, [])
    request = DoctorRequest(
        rendezvous, backend, nproc, python, timeout, changes, lambda further: srun + command_with(sys.argv[2:], further)
    )
    return examine_nodes(request, lambda text: click.echo(f"ddplaunch: {text}", err=True))


@command
@click.option("--gpus", type=values.Parsed("LIST", parse_selection), help="Test only these of the visible GPUs.")
@click.option(
    "--python",
    type=click.Path(),
    envvar=["DDPLAUNCH_PYTHON", "PYTHON_EXEC"],
    help="The interpreter whose torch to test.",
)
@click.option(
    "--timeout",
    type=values.Parsed("TIME", values.positive_duration),
    default="20s",
    help="When to call it a hang. Default: 20s.",
)
def doctor(gpus: list[str] | None, python: str | None, timeout: float, as_json: bool, **flags: Any) -> int:
    """With a job's flags for several nodes, or under srun, it tests the network between them.

    Exits with 1 if something is broken.
    """
    from ...cluster import slurm
    from ...gpu.doctor import examine
    from ..hardware import find_visible
    from ..topology import rendezvous_from

    python = find_executable(os.path.expanduser(python), "the interpreter") if python else sys.executable
    step, visible = slurm.current_step(os.environ), find_visible(gpus)
    is_alone = not (flags["nnodes"] or (step and step.tasks == step.nodes > 1))
    rendezvous = None if is_alone else rendezvous_from(flags, [])
    if rendezvous and rendezvous.max_nodes > 1:
        diagnosis = _examine_nodes(rendezvous, visible, python, timeout, flags, "srun " if step else "")
        if step and step.node_rank and diagnosis.findings[1:]:  # srun shows node 0's table, which is the same
            return 0
    elif given := [name for name, value in flags.items() if value and name.startswith(("nccl", "master", "rdzv"))]:
        raise LaunchError(f"the doctor takes --{given[0].replace('_', '-')} only with --nnodes 2 or more")
    else:
        announce = (lambda text: click.echo(f"{text}...", err=True)) if sys.stderr.isatty() else (lambda text: None)
        diagnosis = examine(visible, ",".join(gpus or []), python, timeout, announce)
    if as_json:
        print_json(diagnosis)
    else:
        tables.print_diagnosis(diagnosis)
    return int(not diagnosis.healthy)


doctor.params += _flags_of_a_job()
