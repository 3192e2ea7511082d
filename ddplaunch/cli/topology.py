"""From torchrun's rendezvous flags, or a Slurm step, to where and how the nodes meet."""

import os
import random
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..cluster import slurm
from ..errors import LaunchError
from ..protocol.cluster import RendezvousSettings
from . import values

_STATIC_PORT, _C10D_PORT = 29500, 29400


def rendezvous_from(flags: Mapping[str, Any], warnings: list[str]) -> RendezvousSettings:
    reader = _Reader(flags, warnings)
    if flags["standalone"]:
        return reader.standalone()
    return reader.static() if reader.backend == "static" else reader.dynamic()


def _slurm_step(flags: Mapping[str, Any]) -> slurm.SlurmStep | None:
    """The step that started us, unless the flags ask for a job of another shape."""
    step = slurm.current_step(os.environ)
    if step is None or flags["standalone"] or flags["nnodes"] not in (None, (step.nodes, step.nodes)):
        return None
    if flags["nnodes"] is None or step.nodes > 1:
        step.require_one_task_a_node()
    return step if step.nodes > 1 else None


class _Reader:
    """Turns the rendezvous flags into settings, and adds a warning for those that have no effect."""

    def __init__(self, flags: Mapping[str, Any], warnings: list[str]) -> None:
        self._flags, self._warnings = flags, warnings
        try:
            self._host, self._port = values.endpoint(flags["rdzv_endpoint"] or "")
        except ValueError as problem:
            raise LaunchError(f"--rdzv-endpoint: {problem}") from None
        self._step = step = _slurm_step(flags)
        self._job_id = str(random.getrandbits(63)) if flags["rdzv_id"] == "" else flags["rdzv_id"]
        self.backend = flags["rdzv_backend"] or "static"
        least, most = flags["nnodes"] or ((step.nodes, step.nodes) if step else (1, 1))
        is_fixed_store = self.backend == "static" and bool(self._port or flags["master_port"] or most > 1)
        self._base = RendezvousSettings(
            job_id=self._job_id or "none",
            min_nodes=least,
            max_nodes=most,
            local_addr=flags["local_addr"] or "",
            conf=flags["rdzv_conf"] or {},
            serve_store=is_fixed_store or os.environ.get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") != "1",
        )
        self._alone = replace(self._base, host=self._base.local_addr or self._base.host)

    def _unused(self, why: str, *names: str) -> None:
        for name in names:
            if self._flags[name]:
                self._warnings.append(f"--{name.replace('_', '-')} has no effect {why}")

    def standalone(self) -> RendezvousSettings:
        if self._base.min_nodes > 1:
            raise LaunchError(f"--standalone is for one node, and --nnodes asks for {self._base.min_nodes}")
        self._unused("with --standalone", "master_addr", "master_port", "rdzv_endpoint", "node_rank")
        return replace(self._alone, job_id=self._job_id or str(uuid.uuid4()), max_nodes=1)

    def dynamic(self) -> RendezvousSettings:
        base, host, port, endpoint = self._base, self._host, self._port, self._flags["rdzv_endpoint"] or ""
        self._unused(f"with the {self.backend} backend", "master_addr", "master_port")
        asked_rank = self._flags["node_rank"]
        base = replace(base, asked_rank=self._step.node_rank if asked_rank is None and self._step else asked_rank)
        if self.backend == "c10d" and base.max_nodes == 1:
            return self._alone
        if self._step and not endpoint:
            host, port = slurm.address_of(self._step.first_host), self._step.port
            endpoint, base = f"{host}:{port}", replace(base, job_id=self._job_id or self._step.job_id)
        if self.backend == "c10d" and port == 0:
            raise LaunchError("--rdzv-endpoint: other nodes cannot find port 0; name a port")
        return replace(base, backend=self.backend, host=host or "localhost", port=port or _C10D_PORT, endpoint=endpoint)

    def static(self) -> RendezvousSettings:
        base, flags, step, nodes = self._base, self._flags, self._step, self._base.max_nodes
        if self._host and self._port is None:
            raise LaunchError(
                f"--rdzv-endpoint {self._host} needs a port with the static backend; or add --rdzv-backend c10d"
            )
        node_rank = flags["node_rank"] if flags["node_rank"] is not None else step.node_rank if step else 0
        if node_rank >= nodes:
            raise LaunchError(f"--node-rank {node_rank} does not fit --nnodes {nodes}: nodes count from 0")
        host, port = self._host or flags["master_addr"], flags["master_port"] if self._port is None else self._port
        if nodes == 1:
            job_id = self._job_id or ("none" if port else str(uuid.uuid4()))
            return replace(self._alone, host=host or self._alone.host, port=port or 0, job_id=job_id)
        if base.min_nodes < nodes:
            self._warnings.append(
                f"the static backend waits for all {nodes} nodes; for {base.min_nodes}:{nodes}, add --rdzv-backend c10d"
            )
        if port == 0:
            raise LaunchError("other nodes cannot find port 0; name a port")
        if step and not host:
            host, port = slurm.address_of(step.first_host), port or step.port
            base = replace(base, job_id=self._job_id or step.job_id)
        self._unused("with the static backend", "local_addr")
        base = replace(base, backend="static", min_nodes=nodes, node_rank=node_rank)
        return replace(base, host=host or base.host, port=port or _STATIC_PORT)
