"""What ddplaunch tells every process of the command, through the environment."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..origins import OWN_FOLDER

VARIABLE = "_DDPLAUNCH_COMMAND"
DEEPSPEED_MARK = "_DDPLAUNCH_DEEPSPEED"  # tells a supervisor whose place it takes
_BOOT_FOLDER = os.path.join(OWN_FOLDER, "rank", "boot")


class Order(NamedTuple):
    """Every Python of the command imports this, so it is a NamedTuple: dataclasses are slow to import."""

    supervisor: list[str]  # the command that runs one job, when the launcher's flags are added
    words: list[str]  # what the user has typed after `ddplaunch`
    folder: str  # the user's working folder
    had_python_path: bool
    terminal: str  # the terminal that --debug uses
    chosen_gpus: list[str]  # the GPUs that --gpus has chosen
    shown_gpus: int  # how many GPUs --cpu shows; 0 without it
    is_rehearsal: bool
    socket: str = ""  # where the front listens
    held_back: Sequence[str] = ()  # in the sandbox: the folder for notes on uploads, and the one for their files

    @classmethod
    def inherited(cls) -> "Order":
        return cls(*json.loads(os.environ[VARIABLE]))

    def added_to(self, environment: Mapping[str, str]) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [_BOOT_FOLDER, environment.get("PYTHONPATH")]))
        if self.shown_gpus:
            environment = {**environment, "PATH": self._own_programs + environment.get("PATH", os.defpath)}
        return {**environment, "PYTHONPATH": path, VARIABLE: json.dumps(self)}

    @property
    def _own_programs(self) -> str:
        return os.path.dirname(self.socket) + os.pathsep

    def python_path(self) -> list[str]:
        """Return PYTHONPATH as it would be without us, when `src:$PYTHONPATH` may end in an empty entry."""
        entries = os.environ["PYTHONPATH"].split(os.pathsep) if "PYTHONPATH" in os.environ else []
        if self.had_python_path or entries == [_BOOT_FOLDER]:
            return [entry for entry in entries if entry != _BOOT_FOLDER]
        return ["" if entry == _BOOT_FOLDER else entry for entry in entries]

    def leave_environment(self) -> None:
        """Undo `added_to` in this process's environment."""
        if path := self.python_path():
            os.environ["PYTHONPATH"] = os.pathsep.join(path)
        else:
            os.environ.pop("PYTHONPATH", None)
        del os.environ[VARIABLE]
        if self.shown_gpus and "PATH" in os.environ:
            os.environ["PATH"] = os.environ["PATH"].replace(self._own_programs, "")
