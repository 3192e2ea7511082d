"""Imports `torch._dynamo` ahead. DDP and the optimizers load it in mid-script, and it takes as long as torch itself.

This is the one import that is made out of the script's order. It stays hidden until the script gets to it, and what
it read is then compared with what it would read now.
"""

import logging
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .. import debug_log
from ..reaper import linux
from . import safety
from .backups import Backups
from .survey import Survey

NAME = "torch._dynamo"


def why_not(survey: Survey) -> str:
    """What might set a variable that the import reads. A rank cannot be started again, so any doubt counts."""
    if unseen := sorted(survey.libraries - sys.modules.keys()):
        return f"{unseen[0]} is imported later, and may set variables"
    return survey.doubt


class LateImport:
    def __init__(self, backups: Backups, forbidden_variables: set[str]) -> None:
        """Gives up, to the backup that the caller has made, if the import is not safe."""
        self.on_difference: Callable[[str], None] = lambda variable: None
        before, files, loggers = dict(os.environ), linux.open_files(), set(logging.root.manager.loggerDict)
        self._read: dict[str, str | None] = {}

        def on_variable(name: str) -> None:
            if name in forbidden_variables:
                backups.give_up(f"{NAME} reads {name}, which the script sets")
            self._read[name] = before.get(name)

        stop_watching = safety.watch_variables(on_variable)
        try:
            __import__(NAME)
        except Exception as error:
            debug_log.swallowed(f"importing {NAME} ahead")
            backups.give_up(f"{NAME} failed to import ({type(error).__name__})")
        stop_watching()
        if objection := safety.objection(backups, files):
            backups.give_up(f"{NAME} {objection}")
        self._loggers = set(logging.root.manager.loggerDict) - loggers
        self._variables_set = {name: os.environ.pop(name) for name in os.environ.keys() - before.keys()}
        self._module = sys.modules.pop(NAME)
        self._spec = self._module.__spec__
        delattr(sys.modules["torch"], "_dynamo")
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == NAME else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._module

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._spec
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]  # another thread may be walking it
        for name, value in self._read.items():
            if os.environ.get(name) not in (value, self._variables_set.get(name, value)):
                self.on_difference(name)
        for name, value in self._variables_set.items():
            os.environ.setdefault(name, value)
        for name in self._loggers:  # `dictConfig` disables those that exist, and these did not yet
            if isinstance(logger := logging.root.manager.loggerDict.get(name), logging.Logger):
                logger.disabled = False
