"""Whether `--debug` and `--debugpy` can work here."""

import contextlib
import os
import shlex
import socket

from ..errors import NOT_FOUND, LaunchError
from ..job.checks import has_module
from ..job.spec import Program
from ..words import count


def terminal_for_debugger(warnings: list[str]) -> str:
    with contextlib.suppress(OSError):
        if os.tcgetpgrp(0) == os.getpgrp():
            return os.ttyname(0)
    warnings.append("--debug has no effect, since this job is not in the foreground of a terminal")
    return ""


def check_debugpy(rank: int, port: int, program: Program, most_ranks: int | None) -> None:
    """Raise if --debugpy cannot work. `most_ranks` is None if the number of ranks depends on other nodes."""
    if program.kind == "executable":
        raise LaunchError("--debugpy needs a Python script or module, and cannot work with --no-python")
    if most_ranks is not None and rank >= most_ranks:
        raise LaunchError(f"--debugpy names rank {rank}, but this job has {count(most_ranks, 'rank')}, from 0")
    if not has_module("debugpy", program.python):
        raise LaunchError(
            f"--debugpy needs its package; run: {shlex.quote(program.python)} -m pip install debugpy", NOT_FOUND
        )
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        why = os.strerror(error.errno or 0).lower()
        raise LaunchError(
            f"--debugpy cannot listen on port {port}: {why}; choose another with --debugpy {rank}:PORT"
        ) from None
