"""What our own helper processes have in common."""

import os
import signal
import sys

from . import linux

_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def own_command(module: str, *flags: str) -> list[str]:
    """Return a command that runs a module's main() from this copy of the package, whatever the working folder holds."""
    find = f"sys.path[:] = [{_PACKAGE_PARENT!r}, *filter(None, sys.path)]; import ddplaunch; del sys.path[0]"
    code = f"import sys; {find}; from {module} import main; main()"
    return [sys.executable, *flags, "-c", code]


def become_service(name: str) -> None:
    """Ignore the signals that a scheduler sends to a whole job: ranks that save on the way out need this process."""
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, signal.SIG_IGN)
    linux.set_name(name)
