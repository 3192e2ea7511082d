"""Finding and ending a subreaper's descendants."""

import os
import signal
from collections.abc import Collection, Iterator

from . import linux
from .linux import Process

HELPER_GRACE = 0.25
KILL_WAIT = 10.0
SWEEP_POLL = 0.002
MARK_VARIABLE = "_DDPLAUNCH_JOB"


def descendants(pid: int, spare: Collection[int] = ()) -> list[Process]:
    """List the descendants, parents first, leaving out the spared processes and all below them."""
    found = [child for child in linux.children(pid) if child.pid not in spare]
    for process in found:
        found += [child for child in linux.children(process.pid) if child.pid not in spare]
    return found


def mark_for(scratch: str) -> str:
    """The value of MARK_VARIABLE for all of a job's processes. Empty under a subreaper, which keeps its orphans."""
    return "" if linux.has_subreapers() else scratch


def lost_orphans(ancestor: int, mark: str) -> list[Process]:
    """Without a subreaper, orphans fall to init. They are known by the variable that they have inherited."""
    if not mark:
        return []
    marked = [pid for pid in linux.all_pids() if linux.has_variable(pid, f"{MARK_VARIABLE}={mark}")]
    kept = {process.pid for process in descendants(ancestor)}
    return [process for pid in marked if pid not in kept and (process := linux.describe(pid))]


def reap() -> Iterator[tuple[int, int]]:
    """The pid and exit code (negative for a signal) of every child that has ended."""
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return
        if not pid:
            return
        yield pid, os.waitstatus_to_exitcode(status)


class ProcessSweep:
    """Ends every descendant: first waits for some process groups, then asks, then kills, then gives up.

    The owner reaps between calls of `advance`.
    """

    def __init__(
        self,
        now: float,
        mark: str,
        *,
        spare: Collection[int] = (),
        own: Collection[int] = (),
        groups: Collection[int] = (),
        patience: float = 0.0,
        grace: float = 0.0,
    ) -> None:
        self._spare, self._own, self._groups = set(spare), set(own), set(groups)
        self._ask_at = now + patience
        self._grace, self._mark = grace, mark
        self._asked: set[int] = set()
        self.helpers: set[int] = set()
        self.left: list[Process] = []

    @property
    def survivors(self) -> list[str]:
        return [f"pid {process.pid} ({process.name}, state {process.state})" for process in self.left]

    def advance(self, now: float) -> bool:
        """Signal what is due. Return True when the sweep is over; `left` then holds what could not be killed."""
        self.left = descendants(os.getpid(), self._spare) + lost_orphans(os.getpid(), self._mark)
        self.helpers.update(process.pid for process in self.left if process.pid not in self._own)
        if now < self._ask_at:
            if any(process.group in self._groups for process in self.left):
                return False
            self._ask_at = now
        for process in self.left:
            if process.pid in self._own or now >= self._ask_at + self._grace:
                linux.send_signal(process, signal.SIGKILL)
            elif process.pid not in self._asked:
                self._asked.add(process.pid)
                linux.send_signal(process, signal.SIGTERM)
                linux.send_signal(process, signal.SIGCONT)
        return not self.left or now > self._ask_at + self._grace + KILL_WAIT
