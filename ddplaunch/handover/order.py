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
    supervisor: list[str]  # the command that runs one job, when the launcher's flags are added
    words: list[str]  # that the user has typed after `ddplaunch`
    folder: str  # where the user has typed them
    had_python_path: bool
    terminal: str  # under --debug
    chosen_gpus: list[str]  # by --gpus
    shown_gpus: int  # under --cpu; otherwise 0
    is_rehearsal: bool
    socket: str = ""  # the front's
    held_back: Sequence[str] = ()  # in the sandbox, the folder for notes on uploads, and the one for their files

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
        """As it would be without us. `PYTHONPATH=src:$PYTHONPATH` would have an empty entry, the working folder."""
        entries = os.environ["PYTHONPATH"].split(os.pathsep) if "PYTHONPATH" in os.environ else []
        if self.had_python_path or entries == [_BOOT_FOLDER]:
            return [entry for entry in entries if entry != _BOOT_FOLDER]
        return ["" if entry == _BOOT_FOLDER else entry for entry in entries]

    def leave_environment(self) -> None:
        os.environ["PYTHONPATH"] = os.pathsep.join(path := self.python_path())
        del os.environ[VARIABLE]
        if self.shown_gpus and "PATH" in os.environ:
            os.environ["PATH"] = os.environ["PATH"].replace(self._own_programs, "")
        if not path:
            del os.environ["PYTHONPATH"]
