"""Undo for a process: a sleeping fork of it, which takes over when it gives up or dies."""

import mmap
import os
import signal
import sys
import time
import warnings
from typing import NoReturn

from ..protocol.template import OUTPUT_MARK

_LONGEST_REASON = 1024


def fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _mark_output() -> None:
    for fd in (1, 2):
        os.write(fd, OUTPUT_MARK)


class Backups:
    """This process's latest backup, and why the process gave up. Call `make` before `give_up`."""

    def __init__(self) -> None:
        self._reason = mmap.mmap(-1, _LONGEST_REASON)  # shared with the forks, so that it outlasts a crash
        self.pid = self.alarm_fd = 0

    @property
    def reason(self) -> str:
        return self._reason[:].rstrip(b"\0").decode(errors="replace")

    @reason.setter
    def reason(self, text: str) -> None:
        self._reason[:] = text.encode(errors="replace")[:_LONGEST_REASON].ljust(_LONGEST_REASON, b"\0")

    def make(self) -> bool:
        """Replace the backup. Return False at once in this process, and True in the backup when it takes over."""
        _mark_output()
        original, (sleeping_end, alarm_fd) = os.getpid(), os.pipe()
        if (pid := fork()) == 0:
            for fd in filter(None, (alarm_fd, self.alarm_fd)):
                os.close(fd)
            self.pid = self.alarm_fd = 0
            os.read(sleeping_end, 1)
            os.close(sleeping_end)
            while os.getppid() == original:  # once the original is gone, the backup is the keeper's child
                time.sleep(0.002)
            return True
        os.close(sleeping_end)
        self.discard()
        self.pid, self.alarm_fd = pid, alarm_fd
        return False

    def discard(self) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
            os.close(self.alarm_fd)
        self.pid = self.alarm_fd = 0

    def give_up(self, reason: str) -> NoReturn:
        sys.setprofile(None)
        self.reason = reason
        os.write(self.alarm_fd, b"!")  # closing the pipe would not do if a child has inherited it
        os._exit(0)
