"""The test's side: starts a server, and has it start launchers."""

import contextlib
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

from ddplaunch.protocol.settings import Settings

from . import messages

NAME = "fork-server"  # the process name of the server and its waiters, which belong to no job
SCRIPT = "train.py"
READ_AT_IMPORT = ("CUDA", "LD_", "MKL_", "OMP_", "PYTHON", "PYTORCH", "STAND_IN_", "TORCH")
_HERE = Path(__file__).parent
_LAUNCHER = f"import sys; sys.path[0] = {str(_HERE.parent)!r}; from fork_server.launcher import main; main()"


class ForkServer:
    """Serves jobs in one folder, since Python fixes its script's path at its start. It ends with this process."""

    def __init__(self, folder, env):
        self._connection, theirs = messages.pair()
        env = Settings("template").added_to(env | {"OMP_NUM_THREADS": "1"})
        env["PYTHONPATH"] = os.pathsep.join([str(_HERE / "boot"), env["PYTHONPATH"]])
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", SCRIPT], cwd=folder, env=env, stdin=theirs, start_new_session=True
            )
        assert messages.receive(self._connection)[0] == "ready"

    def start(self, words, folder, env, stdout, stderr):
        ours, theirs = messages.pair()
        request = {"command": [sys.executable, "-c", _LAUNCHER, *words], "folder": str(folder), "env": env}
        with theirs:
            messages.send(self._connection, request, [theirs.fileno(), stdout.fileno(), stderr.fileno()])
        return ForkedProcess(words, ours)


class ForkedProcess:
    """What the tests use of `subprocess.Popen`, for a launcher whose parent is the server's waiter."""

    def __init__(self, args, connection):
        self.args, self._connection, self.returncode = args, connection, None
        self.pid = messages.receive(connection)[0]

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._connection], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._connection:  # the waiter reaps only once this is closed, so the pid is safe to signal until now
                self.returncode = messages.receive(self._connection)[0]
        return self.returncode

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def send_signal(self, signum):
        if self.returncode is None:
            os.kill(self.pid, signum)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
