"""`--notify`: runs the user's command with the report on its stdin. Whatever becomes of it, the job is not affected."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import Literal

from ...reaper import linux
from ...runs.report import Report
from ...words import plain

Event = Literal["end", "restart", "stall"]
LIMIT = 15.0


class Notifier:
    """Runs each notification in its own thread. The main thread calls `send`, and `wait` before it exits."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._threads: list[threading.Thread] = []

    def send(self, event: Event, report: Report, summary: str, warn: Callable[[str], None]) -> None:
        """Run the user's command in a thread, with the report on its stdin. That thread calls `warn` if it fails."""
        environment = {key: value for key, value in os.environ.items() if key != "DDPLAUNCH_NOTIFY"}
        environment["DDPLAUNCH_EVENT"], environment["DDPLAUNCH_RUN_ID"] = event, report.run_id
        environment["DDPLAUNCH_SUMMARY"] = " ".join(plain(summary).encode(errors="replace").decode().split())[:500]
        text = json.dumps(report, default=vars) + "\n"

        def run() -> None:
            if problem := self._run(text, environment):
                warn(f"the --notify command {problem}")

        self._threads = [*filter(threading.Thread.is_alive, self._threads), threading.Thread(target=run, daemon=True)]
        self._threads[-1].start()

    def wait(self) -> None:
        for thread in self._threads:
            thread.join()

    def _run(self, text: str, environment: dict[str, str]) -> str:
        launcher = os.getpid()
        try:
            # We use files, since a pipe would keep us waiting for whatever the command leaves in the background.
            with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as printed:
                given.write(text.encode())
                given.seek(0)
                process = subprocess.Popen(
                    self._command,
                    stdin=given,
                    stdout=printed,
                    stderr=printed,
                    env=environment,
                    start_new_session=True,
                    preexec_fn=lambda: linux.die_with_parent(launcher),
                )
                code = process.wait(LIMIT)
                printed.seek(max(printed.seek(0, os.SEEK_END) - 300, 0))
                last_line = printed.read().decode(errors="replace").strip().rpartition("\n")[2]
        except OSError as error:
            return f"could not be run: {self._command[0]}: {error.strerror}"
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return f"was killed after {LIMIT:.0f}s"
        return f"exited with code {code}{f': {last_line}' if last_line else ''}" if code else ""
