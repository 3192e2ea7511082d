"""Carries a dormant probe into the processes that a script starts with multiprocessing.

One wakes if it is a worker of torch's `mp.spawn`, or joins a process group. Loader workers never do.
"""

import dataclasses
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ..protocol.codec import dumps
from ..protocol.frames import Frame
from ..protocol.observations import Awaited
from ..protocol.settings import BOOT_FOLDER
from ..reaper import linux
from . import stacks
from .connection import Connection
from .patching import Hook, Patcher
from .postmortem.endings import Endings
from .shield import Callback, transparent
from .torch_api import signs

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
    """Tracks the script's child processes. Hooks enter on the script's threads, `awaited_at_exit` on the probe's."""

    def __init__(self, connection: Connection, endings: Endings, patcher: Patcher, wake: Callable[[int], None]) -> None:
        self._connection, self._endings, self._patcher, self._wake = connection, endings, patcher, wake
        self._handled_at_start: BaseException | None = None
        self._has_own_local_rank = False
        self._targets: weakref.WeakKeyDictionary[Any, Awaited] = weakref.WeakKeyDictionary()

    @transparent
    def with_dormant_probe(self, original: Callback, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        settings = dataclasses.replace(self._connection.settings, role="child")
        return {"ddplaunch": _BootOnUnpickling(dumps(settings)), **original(*args, **kwargs)}

    def own_hooks(self) -> list[Hook]:
        """Return the hooks that are installed only in a process that `multiprocessing` has started."""
        return [Hook("os:putenv", "workers", "Whether a worker has set a `LOCAL_RANK` of its own", self.variable_set)]

    def variable_set(self, name: str | bytes, _: object) -> None:
        self._has_own_local_rank |= os.fsdecode(name) == "LOCAL_RANK"

    @transparent
    def without_parents_local_rank(self, original: Callback, /, *args: Any, **kwargs: Any) -> Any:
        """nccl2 takes its GPU from LOCAL_RANK, which workers of `mp.spawn` all inherit as 0 from their one parent.

        Without that variable it goes by their ranks, as it does under plain `python`.
        """
        is_inherited = os.environ.get("LOCAL_RANK") == "0" and os.environ.get("LOCAL_WORLD_SIZE") == "1"
        if not (self._connection.is_child and is_inherited) or self._has_own_local_rank:
            return original(*args, **kwargs)
        del os.environ["LOCAL_RANK"]
        try:
            return original(*args, **kwargs)
        finally:
            os.environ["LOCAL_RANK"] = "0"
            self._has_own_local_rank = False

    def to_be_started(self, process: Any) -> None:
        """Note what the process will run, which `start` deletes."""
        if not process.daemon:
            self._targets[process] = Awaited("process", *_function_of(process))

    def awaited_at_exit(self, threads: dict[int, list[signs.Position]], main: int) -> list[Awaited]:
        """Return what the exiting rank waits for: Python joins its threads, then multiprocessing its children."""
        functions = {position.code.co_name for position in threads[main]}
        if "_exit_function" in functions:
            return [target for process, target in list(self._targets.items()) if _is_running(process)][:4]
        if "_shutdown" not in functions:
            return []
        found = []
        for thread in threading.enumerate():
            if not thread.daemon and thread.ident != main and thread.ident in threads:
                own = [frame for frame in stacks.describe(threads[thread.ident]) if frame.user]
                name, frame = (own[0].function, own[-1]) if own else _function_of(thread)
                found.append(Awaited("thread", name, frame))
        return found[:4]

    def starting(self, process: Any) -> None:
        self._patcher.install(self.own_hooks())
        self._handled_at_start = sys.exc_info()[1]
        if getattr(getattr(process, "_target", None), "__module__", "") == "torch.multiprocessing.spawn":
            self._wake(process._args[1])

    def ended(self, process: Any) -> None:
        if self._connection.is_child and self._connection.channel:
            error = sys.exc_info()[1]
            self._endings.child_finished(None if error is self._handled_at_start else error)


def _function_of(worker: Any) -> tuple[str, Frame | None]:
    """Return the name and the first line of the function that a thread or a process runs."""
    target = getattr(worker, "_target", None) or type(worker).run
    target = target.func if isinstance(target, functools.partial) else target
    name, code = getattr(target, "__qualname__", type(target).__name__), getattr(target, "__code__", None)
    frames = stacks.frames_at([(code.co_filename, code.co_firstlineno, code.co_name)] if code else [])
    return name, frames[0] if frames else None


def _is_running(process: Any) -> bool:
    """Read /proc, since `is_alive` would reap the process under the feet of the thread that waits for it."""
    found = linux.describe(process.pid) if getattr(process, "_popen", None) else None
    return found is not None and found.state != "Z"
