"""--requeue: follows this node's ranks, ends the slice after Slurm's warning, and has the job put back."""

import contextlib
import signal
import sys
import threading
import time
from dataclasses import replace

from ...cluster import slurm
from ...core.events import SliceOver
from ...core.job import WATCHING, Job
from ...core.requeue import Slice
from ...errors import LaunchError
from ...protocol import counters
from ...protocol.node_facts import Requeue
from ...protocol.verdicts import Verdict
from ...render.last_screen import render_remark, render_warning
from ..loop import Loop
from ..ranks.local_ranks import LocalRanks
from ..reporting.output import Output

_LINGER = 20.0  # longer than --notify may take on node 0, and shorter than Slurm's usual KillWait


class Requeuer:
    """Every node has one, and only node 0's acts. Only the loop's thread enters it."""

    def __init__(self, slurm_job: str, job: Job, loop: Loop, output: Output) -> None:
        self._slurm_job, self._job, self._loop, self._output = slurm_job, job, loop, output
        self._slice = Slice()
        self._ranks: LocalRanks | None = None
        self._is_first_node = self._has_asked_to_stop = self._goes_back = False
        loop.after_each_turn(self._look)

    def begin_attempt(self, ranks: LocalRanks) -> None:
        self._ranks, self._is_first_node, self._has_asked_to_stop = ranks, self._job.round.is_judge, False
        self._slice.begin_attempt(time.monotonic())
        if self._is_first_node and not self._job.past:
            self._loop.in_thread(lambda: slurm.job_state(self._slurm_job), self._warn_if_forbidden)

    def _warn_if_forbidden(self, state: slurm.JobState | None) -> None:
        if state is None:
            self._output.warn("requeue", f"--requeue may fail: `scontrol show job {self._slurm_job}` does")
        elif not state.may_requeue:
            fix = "submit it with sbatch, and with `#SBATCH --requeue`"
            self._output.warn("requeue", f"--requeue will fail, since Slurm does not let this job be requeued; {fix}")

    def end_attempt(self) -> None:
        """Take a last look. Call this while the ranks' counters can still be read."""
        self._look()
        self._ranks = None

    def ranks_were_warned(self, at: float) -> None:
        self._slice.warn_ranks(at)
        if self._is_first_node:
            self._loop.in_thread(lambda: slurm.job_state(self._slurm_job), self._hear_time_left)

    def _hear_time_left(self, state: slurm.JobState | None) -> None:
        if state and state.ends_at:
            self._slice.hear_time_left(state.ends_at - time.time())

    def _look(self) -> None:
        if not (self._ranks and self._is_first_node):
            return
        now, ranks = time.monotonic(), self._ranks.all_ranks
        pages = [rank.probe.page.values for rank in ranks if rank.probe]
        steps, updates, saved_at = (
            max((values[counter] for values in pages), default=0)
            for counter in (counters.BACKWARDS, counters.UPDATES, counters.SAVE_SUCCEEDED_AT)
        )
        self._slice.see(now, int(steps), int(updates), saved_at, is_saving=any(rank.is_saving for rank in ranks))
        is_due = self._job.is_time_short and self._job.phase in WATCHING and self._slice.may_stop(now)
        if is_due and not self._has_asked_to_stop:
            self._has_asked_to_stop = True
            self._loop.post(SliceOver())

    def add_to(self, verdict: Verdict) -> Verdict:
        found = self._output.findings.values()
        outcome = self._slice.outcome(
            verdict,
            is_warned=self._job.is_time_short,
            is_stopped=self._job.stop is not None,
            began_again=any((finding.kind, finding.level) == ("not_resumed", "warning") for finding in found),
        )
        if not (self._is_first_node and outcome):
            return verdict
        self._goes_back = outcome == "yes"
        return replace(verdict, facts=[*verdict.facts, Requeue(self._slurm_job, outcome)])

    def finish(self, exit_code: int) -> None:
        """Requeue the job if that is due. Call this last of all, since Slurm then ends the whole job."""
        if self._goes_back and not self._job.stop:
            try:
                slurm.requeue(self._slurm_job)
                line = render_remark(f"job {self._slurm_job} is back in the queue", 0)
            except LaunchError as error:
                line = render_warning(f"job {self._slurm_job} is not requeued: {error}", [], 0, colour=False)
            with contextlib.suppress(OSError):
                print(line, file=sys.stderr)
        elif exit_code and self._job.is_time_short and not (self._is_first_node or self._job.stop):
            # With KillOnBadExit, this node's exit would have node 0 killed before it has asked.
            ended = threading.Event()
            signal.signal(signal.SIGTERM, lambda *_: ended.set())
            ended.wait(_LINGER)
