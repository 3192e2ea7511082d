"""Carries the holding back into every Python that a rank starts, through `sitecustomize`."""

import json
import os
from collections.abc import Mapping
from typing import Any

from ...probe.shield import Callback, transparent
from ...protocol.settings import BOOT_FOLDER

VARIABLE = "_DDPLAUNCH_HELD_BACK"


class ChildEnvironment:
    """Puts the run's folders into the environment of child processes. Any thread that starts one enters it."""

    def __init__(self, run_folder: str, tmp: str) -> None:
        self._folders = json.dumps([run_folder, tmp])

    def _variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        path = environment.get("PYTHONPATH", "")
        others = [entry for entry in path.split(os.pathsep) if entry != BOOT_FOLDER] if path else []
        return {"PYTHONPATH": os.pathsep.join([BOOT_FOLDER, *others]), VARIABLE: self._folders}

    def export(self, *_: Any, **__: Any) -> None:
        """Set the variables. This runs again before each start, since the script may have set its own PYTHONPATH."""
        os.environ.update(self._variables(os.environ))

    @transparent
    def popen(self, original: Callback, /, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("env") is None:
            self.export()
        else:
            given = {os.fsdecode(name): os.fsdecode(value) for name, value in kwargs["env"].items()}
            kwargs["env"] = given | self._variables(given)
        original(*args, **kwargs)
