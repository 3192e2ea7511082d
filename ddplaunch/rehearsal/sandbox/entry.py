"""Enters the sandbox, and then becomes a command. It imports little, since every run waits for it."""

import json
import os
import socket
import sys

from . import mounts, seccomp

ERROR_FILE = "entry-error"


def enter(upper: str, work: str, passages: list[str], guard_socket: str) -> None:
    """Without an upper layer there is no overlay. Without a guard, all but the overlay is read-only."""
    if upper:
        mounts.enter_overlay(upper, work, passages)
    if not guard_socket:
        mounts.seal(passages)
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as guard:
        guard.connect(guard_socket)
        listener = seccomp.install()
        socket.send_fds(guard, [b"listener"], [listener])
        os.close(listener)


def main() -> None:
    folder, arguments, *command = sys.argv[1:]
    with open(os.path.join(folder, ERROR_FILE), "w") as errors:
        try:
            enter(*json.loads(arguments))
            os.execvp(command[0], command)
        except OSError as error:
            errors.write(str(error))
    sys.exit(1)
