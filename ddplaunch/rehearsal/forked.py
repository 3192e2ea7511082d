"""One run's supervisor, as a fork of the conductor."""

import os
import signal
import traceback
from dataclasses import replace
from pathlib import Path

from ..errors import LaunchError
from ..job.spec import JobSpec
from ..protocol import rehearsal
from ..reaper import linux
from ..runs.report import Report
from ..runtime.enclosure import Enclosure
from ..runtime.supervisor import Supervisor


class Forked:
    """The conductor's handle on a supervisor that it forks. Poll `has_ended` until it is true, then call `report`."""

    def __init__(self, spec: JobSpec, folder: str, enclosure: Enclosure) -> None:
        self._folder, self._stop_signal = folder, spec.stop_signals[0]
        own = replace(spec, rehearsal=folder, report_path=os.path.join(folder, "report.json"), notify=())
        parent = os.getpid()
        signal.pthread_sigmask(signal.SIG_BLOCK, spec.stop_signals)  # until the supervisor has its handlers
        self._pid, self._code = os.fork(), 0
        if not self._pid:
            linux.die_with_parent(parent)
            os._exit(_supervise(own, enclosure))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, spec.stop_signals)
        self.was_stopped = False

    def signal(self, signum: int) -> None:
        if self._pid:
            os.kill(self._pid, signum)

    def stop(self) -> None:
        if not self.was_stopped:
            self.was_stopped = True
            self.signal(self._stop_signal)

    def has_ended(self) -> bool:
        if self._pid and os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            pid, self._pid = self._pid, 0  # first, so that no signal goes to a pid that is free again
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            self._code = code if code >= 0 else 128 - code
        return not self._pid

    def report(self) -> Report:
        if report := rehearsal.read(self._folder, "report", Report):
            return report
        error = Path(self._folder, "error")
        why = error.read_text() if error.exists() else f"its supervisor ended with {self._code}"
        raise LaunchError(why, self._code or 1)


def _supervise(spec: JobSpec, enclosure: Enclosure) -> int:
    try:
        if spec.checks:  # the ranks' output is in the record
            nothing = os.open(os.devnull, os.O_RDWR)
            for fd in (0, 1, 2):
                os.dup2(nothing, fd)
        return Supervisor(spec, enclosure).run()
    except LaunchError as error:
        Path(spec.rehearsal, "error").write_text(str(error))
        return error.exit_code
    except BaseException:  # returning would run the conductor twice
        Path(spec.rehearsal, "error").write_text(traceback.format_exc())
        return 1
