"""In a process of the command: has a job run in place of the launcher's own, or tells that this cannot be done."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Mapping
from typing import Any

from . import advice
from .messages import LauncherSignalled, NotTaken, ask, call
from .order import Order

_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def run_job(order: Order, flags: Mapping[str, object], program: list[str], environment: Mapping[str, str]) -> int:
    """Run a supervisor and return its exit code. As our child it gives the ranks our folder, limits and streams."""
    words = [f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items() if value]
    command = [*order.supervisor, str(os.getpid()), *words, "--", program[0], "--", *program[1:]]
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    pid = os.posix_spawn(command[0], command, environment, setsigmask=_PASSED_ON)  # blocked until it can handle them
    handlers, passed_on = {}, set()

    def pass_on(signum: int, _: object) -> None:
        passed_on.add(signum)
        os.kill(pid, signum)

    if threading.current_thread() is threading.main_thread():
        heard = [signum for signum in _PASSED_ON if signal.getsignal(signum) not in (signal.SIG_IGN, None)]
        handlers = {signum: signal.signal(signum, pass_on) for signum in heard}
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)  # the pid stays ours while a handler may use it
    finally:
        for signum, handler in handlers.items():
            signal.signal(signum, handler)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if code - 128 in passed_on and (front := call(order.socket)):
        ask(front, LauncherSignalled(pid))
        front.close()
    return code if code >= 0 else 128 - code


def tell_not_taken(order: Order, what: str, fix: str) -> None:
    """Report unwatched training, and wait for the front's answer. The front may end the command instead."""
    front = call(order.socket)
    if not ask(front, NotTaken(what, fix)):
        print(f"ddplaunch: warning: {what}. {fix}", file=sys.stderr, flush=True)
        if order.is_rehearsal:
            os._exit(1)
    if front:
        front.close()


def tell_of_training(order: Order, torch: Any) -> None:
    distributed, workers = torch.distributed, sys.modules.get("multiprocessing")
    world = distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1
    is_worker = bool(workers and workers.parent_process())
    if "TORCHELASTIC_RUN_ID" in os.environ:  # these are a function's ranks, of which `leaves_to_torch` has told
        return
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    argv = [str(word) for word in sys.argv] or ["SCRIPT"]  # the script may have emptied it, or added paths to it
    program = ["-m", spec.name.removesuffix(".__main__"), *argv[1:]] if spec else argv
    tell_not_taken(order, *advice.about_training(program, world, is_worker=is_worker))
