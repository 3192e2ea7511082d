"""The template: imports the script's libraries once, then forks a process on each request.

It is started with a rank's own command line and runs inside `sitecustomize`. A fork that is to be a rank returns
from here, and the interpreter goes on to read and run the script as it always does.
"""

import gc
import os
import socket
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..wire import Channel, Message, close_all
from . import linux
from .plan import Plan, Step, shadowed_by

_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri", "/dev/dxg", "/dev/accel")
_HARMLESS_FILES = ("/dev/null", "/dev/urandom")


# Modules that keep the rank from their import in `rank_zero_only.rank`, and how each works it out.
_REMEMBER_THE_RANK: dict[str, Callable[[Any], int]] = {
    "torchmetrics.utilities.prints": lambda module: int(os.environ["LOCAL_RANK"]),
    "lightning.fabric.utilities.rank_zero": lambda module: int(module._get_rank()),
    "lightning_fabric.utilities.rank_zero": lambda module: int(module._get_rank()),
}


def retell_the_rank() -> None:
    """In a fork, once its own variables are set."""
    for name, rank_for in _REMEMBER_THE_RANK.items():
        if module := sys.modules.get(name):
            module.rank_zero_only.rank = rank_for(module)


class Template:
    def __init__(self, channel: Channel, plan: Plan, rank_variables: list[str]) -> None:
        self._channel = channel
        self._plan = plan
        self._rank_variables = set(rank_variables)
        self._files = linux.open_files()
        self._replayed: dict[str, str | None] = {}

    def serve(self) -> Message:
        """Returns only in a fork, with the request that it answers."""
        own_name, keeper = linux.read_text("/proc/self/comm").strip(), os.getppid()
        linux.set_name("ddp-template")
        self._prepare()
        if (name := linux.read_text("/proc/self/comm").strip()) != "ddp-template":  # torch 2.4 renames its importer
            own_name = name
            linux.set_name("ddp-template")
        while True:
            requests = self._channel.receive(wait=True)
            if self._channel.closed:
                os._exit(0)
            if self._gpu_in_use():
                os._exit(1)
            own = _fork_for_adoption(requests)
            close_all([fd for request in requests if request is not own for fd in request["fds"]])
            if own:
                self._channel.close()
                _await_adoption(own["fds"][0], keeper)
                linux.set_name(own_name)
                _reseed()
                return own

    def _prepare(self) -> None:
        gc.disable()  # imports make almost no garbage, and collecting takes a fifth of their time
        for index, step in enumerate(self._plan.steps):
            if objection := self._take(step):
                self._channel.send({"event": "spoiled", "step": index, "why": f"{step.name} {objection}"})
                os._exit(0)
        for key, value in self._replayed.items():  # the script sets these itself, and may look first
            if value is None:
                os.environ.pop(key, None)
            else:
                os.environ[key] = value
        gc.freeze()  # or every collection in a rank would copy the pages that it shares
        gc.enable()
        self._channel.send({"event": "ready"})

    def _take(self, step: Step) -> str:
        """Take one step of the plan, and return what makes the result unfit to fork, if anything."""
        if step.kind == "ignore":
            warnings.filterwarnings("ignore", category=getattr(sys.modules["builtins"], step.name))
            return ""
        if step.kind in ("set", "setdefault"):
            self._replayed.setdefault(step.name, os.environ.get(step.name))
            if step.kind == "set" or step.name not in os.environ:
                os.environ[step.name] = step.values[0]
            return ""
        try:
            with _recording_variables() as variables, _recording_lookups() as modules:
                module = __import__(step.name, fromlist=step.values)
                for name in step.values:
                    getattr(module, name, None)  # lazy packages import on first touch
        except Exception as error:
            is_optional = step.kind == "along" and isinstance(error, ModuleNotFoundError)  # the script will see to it
            return "" if is_optional else f"failed to import ({type(error).__name__})"
        if read := variables & self._rank_variables:
            return f"reads {min(read)} while it is imported"
        if step.kind == "late" and (read := variables & set(self._plan.script_variables)):
            return f"reads {min(read)}, which the script sets"
        if hidden := shadowed_by(self._plan.folders, modules):
            return f"imports {hidden}, and the script has a module of that name"
        if self._gpu_in_use():
            return "initialises the GPU while it is imported"
        for fd, path in linux.open_files().items():
            if fd not in self._files and path not in _HARMLESS_FILES:
                return f"keeps {path} open"
        return "leaves a thread running" if _thread_outlives_fork() else ""

    def _gpu_in_use(self) -> bool:
        cuda = sys.modules.get("torch.cuda")
        initialised = bool(cuda and cuda.is_initialized())
        return initialised or any(path.startswith(_GPU_DEVICES) for path in linux.open_files().values())


@contextmanager
def _recording_variables() -> Iterator[set[str]]:
    names: set[str] = set()
    environ_class: Any = type(os.environ)
    original = environ_class.__getitem__

    def recording(self: Any, key: Any) -> Any:
        caller = sys._getframe(1)
        is_walk = caller.f_code.co_name == "__iter__"  # over all variables, which asks for none of them
        while caller.f_back and caller.f_globals.get("__name__") in ("os", "collections.abc"):
            caller = caller.f_back
        if not is_walk and caller.f_globals.get("__name__") not in _REMEMBER_THE_RANK:
            names.add(os.fsdecode(key))
        return original(self, key)

    environ_class.__getitem__ = recording
    try:
        yield names
    finally:
        environ_class.__getitem__ = original


@contextmanager
def _recording_lookups() -> Iterator[set[str]]:
    names: set[str] = set()

    class Recorder:
        def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
            if path is None:
                names.add(name)

    recorder = Recorder()
    sys.meta_path.insert(0, recorder)
    try:
        yield names
    finally:
        sys.meta_path.remove(recorder)


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _thread_outlives_fork() -> bool:
    """Thread pools such as OpenBLAS's wind down at a fork and restart on demand; any other thread would be lost."""
    if len(linux.threads(os.getpid())) == 1:
        return False
    if (pid := _fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    return len(linux.threads(os.getpid())) > 1


def _fork_for_adoption(requests: list[Message]) -> Message | None:
    """In each new process, its request; None in the template. A go-between forks them, and leaves them orphans."""
    if go_between := _fork():
        os.waitpid(go_between, 0)
        return None
    go_between = os.getpid()
    for request in requests:
        if not _fork():
            os.setsid()
            while os.getppid() == go_between:
                time.sleep(0.002)
            return request
    os._exit(0)


def _await_adoption(handshake_fd: int, keeper: int) -> None:
    linux.die_with_parent(keeper)
    with socket.socket(fileno=handshake_fd) as handshake:
        try:
            handshake.sendall(str(os.getpid()).encode())
            is_wanted = bool(handshake.recv(2))
        except OSError:
            is_wanted = False
    if not is_wanted:
        os._exit(0)


def _reseed() -> None:
    """Draw afresh what an import draws at random. `random` does so by itself."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if sympy_random := sys.modules.get("sympy.core.random"):
        sympy_random.seed()
    if processes := sys.modules.get("multiprocessing.process"):
        processes.current_process().authkey = os.urandom(32)
