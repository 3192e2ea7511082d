"""Whether a process may be forked into ranks, by what it has become."""

import functools
import itertools
import os
import re
import signal
import sys
from collections.abc import Callable
from typing import Any

from ..reaper import linux
from .backups import Backups, fork

_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri", "/dev/dxg", "/dev/accel")
_HARMLESS_FILES = ("/dev/null", "/dev/urandom")
_OWN_SHARED_MAPPINGS = 1  # `Backups` keeps its reason in one
_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)  # Arrow's allocator, which goes on without it in a fork

# Modules that keep the rank from their import in `rank_zero_only.rank`, and how each works it out.
REMEMBER_THE_RANK: dict[str, Callable[[Any], int]] = {
    "torchmetrics.utilities.prints": lambda module: int(os.environ["LOCAL_RANK"]),
    "lightning.fabric.utilities.rank_zero": lambda module: int(module._get_rank()),
    "lightning_fabric.utilities.rank_zero": lambda module: int(module._get_rank()),
}


def is_gpu_in_use() -> bool:
    cuda = sys.modules.get("torch.cuda")
    is_initialised = bool(cuda and cuda.is_initialized())
    return is_initialised or any(path.startswith(_GPU_DEVICES) for path in linux.open_files().values())


def objection(backups: Backups, earlier_files: dict[int, str]) -> str:
    """Say what a fork of this process would lose, or wrongly share. Return "" if nothing."""
    if is_gpu_in_use():
        return "initialises the GPU while it is imported"
    for fd, path in linux.open_files().items():
        if fd not in earlier_files and fd != backups.alarm_fd and path not in _HARMLESS_FILES:
            return f"keeps {path} open"
    if len(re.findall(r"^\S+ rw.s ", linux.read_text("/proc/self/maps"), re.MULTILINE)) > _OWN_SHARED_MAPPINGS:
        return "comes with shared memory, which all ranks would then share"
    if any(child.pid != backups.pid and child.state != "Z" for child in linux.children(os.getpid())):
        return "leaves a process running"
    if signal.getitimer(signal.ITIMER_REAL)[0]:
        return "sets an alarm"
    return "leaves a thread running" if _has_thread_that_outlives_fork() else ""


def _count_threads() -> int:
    names = (linux.read_text(f"/proc/self/task/{thread}/comm").strip() for thread in linux.threads(os.getpid()))
    return sum(name not in _FORK_SAFE_THREADS for name in names)


def _has_thread_that_outlives_fork() -> bool:
    """Thread pools such as OpenBLAS's wind down at a fork and restart on demand; any other thread would be lost."""
    if _count_threads() == 1:
        return False
    if (pid := fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    return _count_threads() > 1


@functools.cache
def _ranks_named_in(path: str) -> list[str]:
    return re.findall(r"""["'](\w*RANK|\w*WORLD_SIZE|MASTER_\w+)["']""", linux.read_text(path))


def watch_variables(on_use: Callable[[str], None]) -> Callable[[], None]:
    """Tell of each variable that is read or set by name through `os.environ`. Returns the call that ends this."""
    places = itertools.product((os.environ, os.environb), ("encodekey", "decodekey"))
    originals = [(environ, name, getattr(environ, name)) for environ, name in places]

    def watched(convert: Callable[[Any], Any], name: Any) -> Any:
        caller = sys._getframe(1)
        is_walk = False  # a walk reads all variables, as for a copy, in which any may then be looked up
        while caller.f_back and caller.f_globals.get("__name__") in ("os", "collections.abc"):
            is_walk |= caller.f_code.co_name in ("__iter__", "copy")
            caller = caller.f_back
        key = convert(name)
        if caller.f_globals.get("__name__") not in REMEMBER_THE_RANK:
            names = _ranks_named_in(caller.f_code.co_filename) if is_walk else [os.fsdecode(key)]
            for used in names:
                on_use(used)
        return key

    def stop() -> None:
        for environ, name, convert in originals:
            setattr(environ, name, convert)

    for environ, name, convert in originals:
        setattr(environ, name, functools.partial(watched, convert))
    return stop
