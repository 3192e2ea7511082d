"""Finds this user's ranks, and their helpers, whose launcher is gone. In doubt, a process is left alone."""

import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from ..masking import mask_command
from . import linux

# Only a launcher sets all of these, and its ranks' descendants inherit them.
_MARKS = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_MAX_RESTARTS", "TORCHELASTIC_USE_AGENT_STORE")
_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "ddplaunch.reaper.keeper")
_GRACE = 3.0


@dataclass
class LeftoverProcess:
    pid: int
    started: float
    rank: str
    memory: int
    command: list[str]


def _is_launcher(process: psutil.Process) -> bool:
    """Any program that has loaded torch may be running its elastic agent: accelerate does."""
    try:
        words = process.cmdline()
        named = any(name in word for word in words[:5] for name in _LAUNCHERS) and "python" in os.path.basename(
            process.exe()
        )
        return named or "libtorch" in linux.read_text(f"/proc/{process.pid}/maps")
    except psutil.Error:
        return False


def _job_of(environment: dict[str, str]) -> tuple[str, ...]:
    log_root = environment.get("TORCHELASTIC_ERROR_FILE", "").partition("/attempt_")[0]
    return environment[_MARKS[0]], environment.get("MASTER_PORT", ""), log_root


def find() -> list[LeftoverProcess]:
    marked: dict[int, tuple[psutil.Process, dict[str, str]]] = {}
    ourselves = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.uids().real == os.getuid() and all(mark in (found := process.environ()) for mark in _MARKS):
                marked[process.pid] = process, found
    live_jobs, orphans = set(), []
    for process, environment in marked.values():
        with contextlib.suppress(psutil.Error):
            parents = process.parents()
            above = [parent for parent in parents if parent.pid not in marked]
            is_outside_our_view = not above  # its parent is in another pid namespace
            if is_outside_our_view or process.pid in ourselves or any(map(_is_launcher, above[:1] + _wrapped(above))):
                live_jobs.add(_job_of(environment))
            else:
                details = (
                    process.create_time(),
                    environment.get("RANK", ""),
                    process.memory_info().rss,
                    mask_command(process.cmdline()),
                )
                orphans.append((_job_of(environment), LeftoverProcess(process.pid, *details)))
    # A daemon that a live job has started is an orphan too.
    return [leftover for job, leftover in orphans if job not in live_jobs]


def _wrapped(above: list[psutil.Process]) -> list[psutil.Process]:
    """The ancestors beyond those whose variables we cannot read, such as sudo or a container's starter."""
    for position, parent in enumerate(above):
        try:
            if parent.environ():
                return above[position : position + 1]
        except psutil.Error:
            continue
    return []


def end(leftovers: Sequence[LeftoverProcess]) -> list[int]:
    """Send SIGTERM, then SIGKILL. Return the pids that are still there."""
    confirmed = {(leftover.pid, leftover.started) for leftover in leftovers}
    processes = []
    for leftover in find():  # look again, since the user may have taken a while to answer
        with contextlib.suppress(psutil.Error):
            if (leftover.pid, leftover.started) in confirmed:
                processes.append(psutil.Process(leftover.pid))
    for action in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                action(process)  # psutil refuses a pid that has been reused
                process.resume()
        for _ in range(int(_GRACE / 0.05)):
            if processes := [process for process in processes if _is_alive(process)]:
                time.sleep(0.05)
    return [process.pid for process in processes]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
