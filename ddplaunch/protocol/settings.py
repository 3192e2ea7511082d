"""What the launcher tells a Python process that it starts."""

import os
from dataclasses import dataclass
from typing import Literal

from ..origins import OWN_FOLDER
from .codec import dumps

BOOT_FOLDER = os.path.join(OWN_FOLDER, "rank", "boot")
BOOT_VARIABLE = "_DDPLAUNCH_BOOT"
Role = Literal["rank", "child", "template", "store"]  # a "child" is a process that a rank has started


@dataclass
class Settings:
    role: Role
    socket: str = ""
    attempt: int = 0
    rank: int = 0
    level: str = "full"  # or "basic"
    debug_log: str = ""
    on_nan: str = "stop"
    nan_patience: int = 100
    trace_nan_from: int | None = None
    max_steps: int = 0
    cpu: bool = False
    gpus: int = 0  # the GPUs that --cpu shows; 0 means one for each rank
    ranks: int = 0  # the ranks on this node
    rehearsal: str = ""  # the folder of this run of --smoke or --check
    terminal: str = ""  # the terminal that --debug uses
    debugpy_port: int = 0
    may_restart: bool = False
    device: int | None = None  # the GPU to make current
    store_port: int = 0
    store_host: str = ""  # set where the store listens on this address alone
    program: str = ""  # the program under --no-python, which may be a wrapper in Python, such as `conda run`

    def pass_on(self) -> None:
        """Pass these to any Python that this one starts, until it shows itself to be the job by importing torch."""
        if not self.program or self.role != "rank":
            return
        for key, value in self.added_to({"PYTHONPATH": os.environ.get("PYTHONPATH", "")}).items():
            os.putenv(key, value)
            # Wrappers copy os.environ. But plain `python` is most likely the job, which must find it as under torchrun.
            if not os.path.basename(self.program).startswith("python"):
                os.environ[key] = value

    def stop_passing_on(self) -> None:
        if not self.program:
            return
        others = [part for part in os.environ.get("PYTHONPATH", BOOT_FOLDER).split(os.pathsep) if part != BOOT_FOLDER]
        # Both are set before they are deleted, since `pass_on` may have set them behind os.environ's back.
        os.environ.update({BOOT_VARIABLE: "", "PYTHONPATH": os.pathsep.join(others)})
        del os.environ[BOOT_VARIABLE]
        if not others:
            del os.environ["PYTHONPATH"]

    def added_to(self, environment: dict[str, str]) -> dict[str, str]:
        """Add the two variables that start the probe. The process takes them out again before its script runs."""
        path = filter(None, [BOOT_FOLDER, environment.get("PYTHONPATH")])  # an empty entry means the working folder
        return environment | {"PYTHONPATH": os.pathsep.join(path), BOOT_VARIABLE: dumps(self)}
