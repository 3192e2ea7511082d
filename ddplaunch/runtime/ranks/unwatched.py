"""Finds a rank whose training we cannot see: it has no probe in it, or it has started a launcher of its own."""

import math
import shlex
from collections.abc import Callable, Sequence

from ...job.ranks import command
from ...job.spec import JobSpec
from ...masking import mask_command
from ...protocol.probe import Unwatched
from ...protocol.verdicts import Policy
from ...reaper import launchers, linux, tree
from .probe_client import ProbeClient
from .rank import Rank

_SHARE_OF_AGE, _LONGEST_GAP = 0.1, 5.0  # between two searches for a launcher


class LauncherSearch:
    """Searches one rank's descendants for a launcher's ranks. Only the loop's thread enters it.

    A search reads every descendant's environment, so searches grow rarer while the rank runs the same Python.
    They do not if a flag needs the probe, since a short-lived launcher would then be passed.
    """

    def __init__(self, rank: Rank, error_file: str, policy: Policy) -> None:
        self._rank, self._error_file = rank, error_file
        self._longest_gap = 0.0 if policy.needs_probe else _LONGEST_GAP
        self._probe: ProbeClient | None = None
        self._began, self._due = math.inf, -math.inf

    def finds_one(self, now: float) -> bool:
        rank, view = self._rank, self._rank.view
        if rank.probe is not self._probe:  # a wrapper script's next Python may be the launcher
            self._probe, self._began, self._due = rank.probe, now, now
        if now < self._due or not (view.pid and view.alive) or view.joined or rank.is_launcher:
            return False
        self._began = min(self._began, now)
        self._due = now + min((now - self._began) * _SHARE_OF_AGE, self._longest_gap)
        return bool(launchers.find_launcher(tree.descendants(view.pid), self._error_file))


def as_launcher(spec: JobSpec, local_rank: int) -> Unwatched:
    """Describe a rank that has started a launcher, with the command that ddplaunch should stand in front of."""
    words = command(spec.program, local_rank)
    if spec.program.kind != "executable":
        words[:2] = ["python"]
    return Unwatched("launcher", command=shlex.join(mask_command(words)))


def missing_probe(
    rank: Rank,
    probes: Sequence[ProbeClient],
    welcome_callers: Callable[[], None],
    *,
    is_fork: bool,
    hang_timeout: float | None,
) -> Unwatched | None:
    """A probe calls in before the first import of a cold start. So torch without a call means that none came."""
    view = rank.view
    if not (view.pid and view.alive) or view.observed(Unwatched) or rank.is_probed:
        return None
    if view.quiet >= (hang_timeout or math.inf):
        return Unwatched("no_python")
    if (rank.probe or not is_fork) and _has_torch_without_probe(rank, probes):
        last = rank.probe
        welcome_callers()
        if rank.probe is last and not view.observed(Unwatched):
            return Unwatched("not_loaded")
    return None


def _has_torch_without_probe(rank: Rank, probes: Sequence[ProbeClient]) -> bool:
    """A process whose probe has gone may have used exec. What lies below it is left out: it may be dying."""
    if rank.steps or rank.view.steps_before:  # the training was seen, and this is an export or the like
        return False
    probed = {probe.pid for probe in probes if not probe.channel.closed or probe is rank.probe}
    pids = [rank.probe.pid] if rank.probe and not rank.view.ending else []
    if rank.view.pid not in probed:
        pids += [rank.view.pid, *(process.pid for process in tree.descendants(rank.view.pid, probed))]
    # One that has closed all descriptors still has its probe's page, and will call again.
    return any(not linux.maps_memory_file(pid) and linux.has_loaded(pid, "libtorch_python.so") for pid in pids)
