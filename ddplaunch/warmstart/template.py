"""The template: a process in the middle of the script's imports, which forks on each request."""

import gc
import os
import socket
import sys
import threading
import time

from ..origins import is_user_module
from ..protocol.template import HANDSHAKE_FD, TEMPLATE_NAME, Fork, ScoutReport, fingerprint
from ..protocol.wire import Channel, close_all
from ..reaper import linux
from . import safety
from .backups import fork
from .freezer import Freezer
from .randomness import Randomness
from .survey import Survey


def retell_the_rank() -> None:
    """Correct the rank that libraries noted at import. Call this in a fork, once its own variables are set."""
    for name, rank_for in safety.REMEMBER_THE_RANK.items():
        if module := sys.modules.get(name):
            module.rank_zero_only.rank = rank_for(module)


class Template:
    """Forks ranks on request. It is made in the scout, and the scout's last backup calls `serve`."""

    def __init__(self, channel: Channel, randomness: Randomness, freezer: Freezer) -> None:
        self._randomness = randomness
        self._freezer = freezer
        self._channel = channel
        self._keeper, self._own_name = os.getppid(), _process_name()
        self._go_between = 0  # in a fork, the pid of its first parent
        linux.set_name(TEMPLATE_NAME)

    def serve(self, why_scout_ended: str, libraries: list[str], found: Survey) -> Fork:
        """Fork on each request. Return only in a fork, with its request; the fork must then call `await_adoption`."""
        outcome = _outcome(why_scout_ended, libraries, found)
        self._randomness.stop_watching()
        if _process_name() != TEMPLATE_NAME:  # torch 2.4 renames its importer
            self._own_name = _process_name()
            linux.set_name(TEMPLATE_NAME)
        if found.uses_gc:  # the script's own use of gc might miss frozen objects
            gc.collect()
        else:
            self._freezer.freeze()
        gc.enable()
        os.setsid()
        _await_adoption(HANDSHAKE_FD, self._keeper)
        self._channel.send(outcome)
        while outcome.libraries:
            requests = [request for request in self._channel.receive(wait=True) if isinstance(request, Fork)]
            if self._channel.closed or safety.is_gpu_in_use():
                break
            own = self._fork_for_adoption(requests)
            close_all([fd for request in requests if request is not own for fd in request.fds])
            if own:
                self._channel.close()
                linux.set_name(self._own_name)
                threading.main_thread()._set_native_id()  # type: ignore[attr-defined]
                self._randomness.reseed()
                return own
        os._exit(0)

    def _fork_for_adoption(self, requests: list[Fork]) -> Fork | None:
        """Return its request in each new process, and None in the template. A go-between forks and orphans them."""
        if go_between := fork():
            os.waitpid(go_between, 0)
            return None
        self._go_between = os.getpid()
        for request in requests:
            if not fork():
                os.setsid()
                return request
        os._exit(0)

    def await_adoption(self, request: Fork) -> None:
        """Wait until the keeper has adopted this fork. Until then a fault of ours only makes the rank start cold."""
        while os.getppid() == self._go_between:
            time.sleep(0.002)
        _await_adoption(request.fds[0], self._keeper)


def _outcome(why_scout_ended: str, libraries: list[str], found: Survey) -> ScoutReport:
    paths = [*found.files, *(str(module.__file__) for module in list(sys.modules.values()) if is_user_module(module))]
    outcome = ScoutReport(list(libraries), "torch" in sys.modules, sources={path: fingerprint(path) for path in paths})
    if found.libraries - sys.modules.keys() or (found.is_partial and not libraries):
        outcome.limit = why_scout_ended or "the script imports its libraries later"
    elif not libraries:
        outcome.limit = "the script imports no library"
    return outcome


def _process_name() -> str:
    return linux.read_text("/proc/self/comm").strip()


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
