"""Each rank's command and environment, as torchrun would make them."""

import os
import re
from collections.abc import Mapping

from ..protocol.cluster import Placement
from ..words import signal_name
from .spec import JobSpec, Program

# These differ between ranks or attempts, so a library that reads one at import cannot be imported ahead.
RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE"),
)
# DeepSpeed's launcher sets none of these.
ONLY_TORCHRUNS = (
    *("GROUP_RANK", "GROUP_WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE"),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_MAX_RESTARTS", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE"),
    *("TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_SIGNALS_TO_HANDLE"),
    *("TORCH_NCCL_ASYNC_ERROR_HANDLING", "OMP_NUM_THREADS"),
)
# These turn torch.compile off.
WITHOUT_COMPILER = {"TORCH_COMPILE_DISABLE": "1", "TORCHDYNAMO_DISABLE": "1"}
_NO_SUCH_GPU = 100
_MACRO = re.compile(r"\$(\$?)(\{local_rank\}|local_rank\b)")


def expand(word: str, local_rank: int) -> str:
    """Fill in `${local_rank}` and `$local_rank`. A second `$` in front keeps the text; any other `$` is left alone."""
    return _MACRO.sub(lambda found: "$" + found[2] if found[1] else str(local_rank), word)


def arguments(program: Program, local_rank: int) -> list[str]:
    return [expand(word, local_rank) for word in program.arguments]


def command(program: Program, local_rank: int) -> list[str]:
    if program.kind == "executable":
        return [program.target, *arguments(program, local_rank)]
    module = ["-m"] if program.kind == "module" else []
    return [program.python, "-u", *module, expand(program.target, local_rank), *arguments(program, local_rank)]


def job_variables(spec: JobSpec, inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that we set alike for every rank and attempt."""
    variables = {
        "LOCAL_WORLD_SIZE": str(spec.nproc),
        "ROLE_NAME": spec.role,
        "TORCHELASTIC_RUN_ID": spec.rendezvous.job_id,
        "TORCHELASTIC_MAX_RESTARTS": str(spec.max_restarts + spec.requeues),
        "TORCHELASTIC_USE_AGENT_STORE": str(spec.rendezvous.serve_store),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(map(signal_name, spec.stop_signals)),
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": inherited.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }
    if max(spec.nproc, spec.gpus) > 1 and "OMP_NUM_THREADS" not in inherited:
        variables["OMP_NUM_THREADS"] = "1"
    changes = {**variables, **spec.environment}
    if spec.cpu:  # the mask lists as many GPUs as `device_count()` says, and none that CUDA could find
        changes["CUDA_VISIBLE_DEVICES"] = ",".join(str(_NO_SUCH_GPU + gpu) for gpu in range(spec.gpus or spec.nproc))
    return {key: value for key, value in changes.items() if value is not None}


def fixed_variables(spec: JobSpec) -> dict[str, str]:
    """Those of RANK_VARIABLES that are known ahead, and the same for all ranks and attempts."""
    return {"WORLD_SIZE": str(spec.nproc)} if spec.rendezvous.max_nodes == 1 and not spec.rendezvous.backend else {}


def job_environment(spec: JobSpec) -> dict[str, str]:
    kept = {key: value for key, value in os.environ.items() if spec.environment.get(key, value) is not None}
    return kept | job_variables(spec, os.environ)


def rank_variables(spec: JobSpec, placement: Placement, local_rank: int) -> dict[str, str]:
    same_role = [member.size if member.role == spec.role else 0 for member in placement.members]
    variables: dict[str, object] = {
        "RANK": placement.first_rank(placement.node_rank) + local_rank,
        "LOCAL_RANK": local_rank,
        "WORLD_SIZE": placement.world_size,
        "GROUP_RANK": placement.node_rank,
        "GROUP_WORLD_SIZE": len(placement.members),
        "ROLE_RANK": sum(same_role[: placement.node_rank]) + local_rank,
        "ROLE_WORLD_SIZE": sum(same_role),
        "MASTER_ADDR": placement.master_addr,
        "MASTER_PORT": placement.master_port,
        "TORCHELASTIC_RESTART_COUNT": placement.restarts + spec.requeues,
    }
    if spec.devices.virtual_local_rank:
        own = spec.devices.entries[local_rank] if spec.devices.entries else local_rank
        # On ROCm the two masks must agree: scripts and libraries read CUDA's, whichever the driver goes by.
        variables |= {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": own, spec.devices.mask_variable: own}
    return {key: str(value) for key, value in variables.items()}
