"""Carries a dormant probe into the processes that a script starts with multiprocessing.

One wakes if it is a worker of torch's `mp.spawn`, or joins a process group. Loader workers never do.
"""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from ..protocol.codec import dumps
from ..protocol.settings import BOOT_FOLDER
from .connection import Connection
from .endings import Endings

# Runs in a spawned interpreter as it unpickles its instructions. The child must start even if this fails.
_BOOT = """
try:
    with open(__file__, "rb") as source:
        exec(compile(source.read(), __file__, "exec"))
except Exception:
    pass
"""


class _BootOnUnpickling:
    def __init__(self, settings: str) -> None:
        path = os.path.join(BOOT_FOLDER, "sitecustomize.py")
        self._variables = {"__name__": "ddplaunch_child", "__file__": path, "CHILD_SETTINGS": settings}

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_BOOT, self._variables)


class Children:
    def __init__(self, connection: Connection, endings: Endings, wake: Callable[[int], None]) -> None:
        self._connection, self._endings, self._wake = connection, endings, wake
        self._handled_at_start: BaseException | None = None

    def add_probe_to(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def get_preparation_data(*args: Any, **kwargs: Any) -> dict[str, Any]:
            settings = dataclasses.replace(self._connection.settings, role="child")
            return {"ddplaunch": _BootOnUnpickling(dumps(settings)), **original(*args, **kwargs)}

        return get_preparation_data

    def starting(self, process: Any) -> None:
        self._handled_at_start = sys.exc_info()[1]
        if getattr(getattr(process, "_target", None), "__module__", "") == "torch.multiprocessing.spawn":
            self._wake(process._args[1])

    def ended(self, process: Any) -> None:
        if self._connection.is_child and self._connection.channel:
            error = sys.exc_info()[1]
            self._endings.child_finished(None if error is self._handled_at_start else error)
