"""From torchrun's rendezvous flags, or a Slurm step, to where and how the nodes meet."""

import os
import random
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..cluster import slurm
from ..errors import LaunchError
from ..job.spec import Rendezvous
from . import values

_STATIC_PORT, _C10D_PORT = 29500, 29400


def rendezvous_from(flags: Mapping[str, Any], warnings: list[str]) -> Rendezvous:
    def unused(why: str, *names: str) -> None:
        for name in names:
            if flags[name] not in (None, "", 0, {}):
                warnings.append(f"--{name.replace('_', '-')} has no effect {why}")

    try:
        host, port = values.endpoint(flags["rdzv_endpoint"] or "")
    except ValueError as problem:
        raise LaunchError(f"--rdzv-endpoint: {problem}") from None
    step = slurm.current_step(os.environ)
    if step and flags["nnodes"] is None and not flags["standalone"]:
        step.require_one_task_a_node()
    elif step and flags["nnodes"] != (step.nodes, step.nodes):
        step = None
    least, most = flags["nnodes"] or ((step.nodes, step.nodes) if step and not flags["standalone"] else (1, 1))
    if step and most > 1:
        step.require_one_task_a_node()
    backend, job_id = flags["rdzv_backend"] or "static", flags["rdzv_id"]
    job_id = str(random.getrandbits(63)) if job_id == "" else job_id
    base = Rendezvous(
        job_id=job_id or "none",
        min_nodes=least,
        max_nodes=most,
        local_addr=flags["local_addr"] or "",
        conf=flags["rdzv_conf"] or {},
        serve_store=(backend == "static" and bool(port or flags["master_port"] or most > 1))
        or os.environ.get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") != "1",
    )
    alone = replace(base, host=base.local_addr or base.host)

    if flags["standalone"]:
        if least > 1:
            raise LaunchError(f"--standalone is for one node, and --nnodes asks for {least}")
        unused("with --standalone", "master_addr", "master_port", "rdzv_endpoint", "node_rank")
        return replace(alone, job_id=job_id or str(uuid.uuid4()), min_nodes=1, max_nodes=1)
    if backend != "static":
        unused(f"with the {backend} backend", "node_rank", "master_addr", "master_port")
        if backend == "c10d" and most == 1:
            return alone
        endpoint = flags["rdzv_endpoint"] or ""
        if step and not endpoint:
            host, port = slurm.address_of(step.first_host), step.port
            endpoint, base = f"{host}:{port}", replace(base, job_id=job_id or step.job_id)
        if backend == "c10d" and port == 0:
            raise LaunchError("--rdzv-endpoint: other nodes cannot find port 0; name a port")
        return replace(base, backend=backend, host=host or "localhost", port=port or _C10D_PORT, endpoint=endpoint)

    if host and port is None:
        raise LaunchError(f"--rdzv-endpoint {host} needs a port with the static backend; or add --rdzv-backend c10d")
    node_rank = flags["node_rank"] if flags["node_rank"] is not None else step.node_rank if step and most > 1 else 0
    if node_rank >= most:
        raise LaunchError(f"--node-rank {node_rank} does not fit --nnodes {most}: nodes count from 0")
    host, port = host or flags["master_addr"], flags["master_port"] if port is None else port
    if most == 1:
        return replace(
            alone, host=host or alone.host, port=port or 0, job_id=job_id or ("none" if port else str(uuid.uuid4()))
        )
    if least < most:
        warnings.append(f"the static backend waits for all {most} nodes; for {least}:{most}, add --rdzv-backend c10d")
    if port == 0:
        raise LaunchError("other nodes cannot find port 0; name a port")
    if step and not host:
        host, port, base = (
            slurm.address_of(step.first_host),
            port or step.port,
            replace(base, job_id=job_id or step.job_id),
        )
    unused("with the static backend", "local_addr")
    return replace(
        base, backend="static", host=host or base.host, port=port or _STATIC_PORT, min_nodes=most, node_rank=node_rank
    )
