"""What the launcher tells a Python process that it starts."""

import os
from dataclasses import dataclass, field

from ..wire import dumps

BOOT_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
BOOT_VARIABLE = "_DDPLAUNCH_BOOT"


@dataclass
class Settings:
    role: str  # "rank", "child" of a rank, "plan", "template" or "store"
    socket: str = ""
    attempt: int = 0
    rank: int = 0
    on_nan: str = "stop"
    nan_patience: int = 100
    device: int | None = None  # to make current
    store_port: int = 0
    store_host: str = ""  # set where the store listens on this address alone
    arguments: list[str] = field(default_factory=list)  # of the other roles

    def added_to(self, environment: dict[str, str]) -> dict[str, str]:
        """The process takes both variables out again before its script runs."""
        path = [BOOT_FOLDER, *([environment["PYTHONPATH"]] if "PYTHONPATH" in environment else [])]
        if path[1:] == [""]:  # an empty entry would put the working folder on sys.path
            del path[1]
        return environment | {"PYTHONPATH": os.pathsep.join(path), BOOT_VARIABLE: dumps(self)}
