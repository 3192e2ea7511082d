"""Where each rank's streams go: torchrun's log folder, redirects, tee and filters."""

import os
import tempfile
from dataclasses import dataclass
from string import Template

from ..errors import LaunchError
from ..job.spec import EVERY_RANK, STDOUT, JobSpec


@dataclass(frozen=True)
class Route:
    stream: int
    shown: bool = True
    file: str = ""
    tee_prefix: str = ""
    filtered_file: str = ""


class Layout:
    """The paths of a job's logs. Call `create` before asking for one."""

    def __init__(self, spec: JobSpec) -> None:
        self._spec, self._logs = spec, spec.logs
        self._disabled = spec.logs.directory == os.devnull
        self.is_temporary = spec.logs.directory is None and any(
            [*spec.logs.tee.values(), *spec.logs.redirects.values()]
        )
        self.root = ""

    def create(self, fallback_root: str) -> None:
        spec, self.root = self._spec, fallback_root
        if self.is_temporary or (spec.logs.directory and not self._disabled):
            try:
                parent = spec.logs.directory or tempfile.mkdtemp(prefix="torchelastic_")
                os.makedirs(parent, exist_ok=True)
                name = spec.rendezvous.job_id.replace(os.sep, "_")
                self.root = os.path.abspath(tempfile.mkdtemp(prefix=f"{name}_", dir=parent))
            except OSError as error:
                raise LaunchError(f"--log-dir {spec.logs.directory!r} cannot be written: {error.strerror}") from None

    def rank_folder(self, attempt: int, local_rank: int) -> str:
        return os.path.join(self.root, f"attempt_{attempt}", str(local_rank))

    def error_file(self, attempt: int, local_rank: int) -> str:
        return "" if self._disabled else os.path.join(self.rank_folder(attempt, local_rank), "error.json")

    def nccl_log(self, attempt: int, local_rank: int) -> str:
        return os.path.join(self.rank_folder(attempt, local_rank), "nccl.log")

    def route(self, stream: int, attempt: int, local_rank: int, rank: int, host: str) -> Route:
        logs = self._logs
        if self._disabled:
            return Route(stream)
        teed, redirected = (
            bool(given.get(local_rank, given.get(EVERY_RANK, 0)) & stream) for given in (logs.tee, logs.redirects)
        )
        shown = (teed or not redirected) and (not logs.shown_ranks or local_rank in logs.shown_ranks)
        name = "stdout.log" if stream == STDOUT else "stderr.log"
        folder = self.rank_folder(attempt, local_rank)
        template = Template(logs.template or "[${role_name}${local_rank}]:")
        prefix = template.safe_substitute(role_name=self._spec.role, local_rank=local_rank, rank=rank, hostname=host)
        is_filtered = teed and shown and logs.filters.get(stream)
        return Route(
            stream,
            shown,
            file=os.path.join(folder, name) if teed or redirected else "",
            tee_prefix=prefix if teed else "",
            filtered_file=os.path.join(os.path.dirname(folder), f"filtered_{name}") if is_filtered else "",
        )
