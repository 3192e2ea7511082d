"""Makes a rehearsal's runs, one after another. Each is an ordinary job, inside the sandbox."""

import contextlib
import math
import re
import signal
import sys
import tempfile
import time
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Literal

from ..errors import LaunchError
from ..job.ranks import WITHOUT_COMPILER
from ..job.spec import JobSpec
from ..protocol import facts, rehearsal
from ..protocol.rehearsal import KEEP_FILE, UNLIMITED, Cycle, Plan, RowState
from ..protocol.verdicts import Verdict
from ..render import screen
from ..render.last_screen import render_remark
from ..render.wording import word_verdict_safely
from ..runs.report import Report
from ..words import count
from . import held_back, stops
from .forked import Forked
from .held_back.notes import Notes
from .progress import Progress
from .sandbox.guard import Refusal
from .stage import Stage

_LEAST_BOUND, _BOUND_IN_RUNS = 60.0, 3  # a rerun's time limit: its least seconds, and a multiple of the last run's
_TICK = 0.02
_ERROR_LINE = re.compile(r"^[\w.]+(?:Error|Exception): (.{1,200})", re.MULTILINE)


@dataclass
class Run:
    folder: str
    ending: Literal["ok", "failed", "out_of_time"]
    summary: str
    cycle: Cycle
    held_back: list[str]
    error: str = ""  # the first line of the exception that ended the run


class RunFailed(Exception):
    """The last run's report is the verdict. The text says when it failed, if that is not plain."""

    state: RowState = "failed"
    why = "a run failed"  # the reason given for the checks that were not made


class RunInterrupted(RunFailed):
    state, why = "interrupted", "it was interrupted"


class RunStopped(RunFailed):
    state, why = "stopped", "the sandbox stopped a run"


def say(text: str) -> None:
    with contextlib.suppress(OSError, LaunchError):
        print(render_remark(text, screen.columns() if sys.stderr.isatty() else 0), file=sys.stderr, flush=True)


def _cycle_in(folder: str) -> Cycle:
    """Return the most that any rank of a run has done, and the earliest of their times."""
    cycles = [Cycle(), *rehearsal.read_all(folder, "cycle", Cycle).values()]
    values = {field.name: [vars(cycle)[field.name] for cycle in cycles] for field in fields(Cycle)}
    return Cycle(**{name: (min if name.endswith("_at") else max)(found) for name, found in values.items()})


class Runs:
    """Makes runs and keeps their reports. The conductor's one thread enters it, and so do its signal handlers."""

    def __init__(self, spec: JobSpec, stage: Stage) -> None:
        self.spec, self._stage, self._sandbox = spec, stage, stage.sandbox
        self.reports: list[Report] = []
        self._spawns = False
        self._current: Forked | None = None
        self._stop: stops.Stop | None = None
        self._signal = 0
        self._is_fresh = True  # no run has been made since the files were last cleared
        self._trained_at = -math.inf  # when the first run on cleared files began to train; older files may be downloads
        self._has_downloads, self._may_keep_downloads = False, True
        for signum in {*spec.stop_signals, signal.SIGUSR1, signal.SIGUSR2}:
            if signal.getsignal(signum) != signal.SIG_IGN:
                signal.signal(signum, self._pass_on)

    def _pass_on(self, signum: int, _: object) -> None:
        """Forward a signal. Ctrl-C reaches the supervisor too, which takes two signals at once for one."""
        self._signal = self._signal or (signum if signum in self.spec.stop_signals else 0)
        if self._current:
            self._current.signal(signum)

    def new_folder(self) -> str:
        return tempfile.mkdtemp(prefix="run-", dir=self._stage.folder)

    def undo(self) -> None:
        """Put the files back as the first run found them, but keep what has been downloaded since."""
        if self._sandbox:
            self._has_downloads = self._sandbox.reset(self._trained_at if self._may_keep_downloads else -math.inf)
        self._is_fresh = True

    def run(self, plan: Plan, *, ranks: int = 0, resumes: bool = False, is_bounded: bool = False) -> Run:
        if self.spec.checks:
            plan = replace(plan, ranks=ranks or self.spec.nproc, real_ranks=self.spec.real_ranks)
        bound = max(_LEAST_BOUND, _BOUND_IN_RUNS * self.reports[-1].seconds) if is_bounded else math.inf
        has_leftovers = self._is_fresh and self._has_downloads
        run = self._run(self._spec_for(plan, ranks, resumes), plan, bound)
        is_nested = any(finding.kind == "nested_job" for finding in self.reports[-1].findings)
        if (run.cycle.spawns or is_nested) and not self._spawns:
            gpus = count(ranks or self.spec.nproc, "GPU")
            say(f"the script spawns its own workers, so it runs as one process that sees {gpus}")
            self._spawns = True
        elif has_leftovers and run.ending != "out_of_time" and not run.cycle.backwards:
            say("it did not train with the files that an earlier run had made before training, so it runs without them")
            self._may_keep_downloads = False
        else:
            return run
        self.undo()
        return self._run(self._spec_for(plan, ranks, resumes), plan, bound)

    def _spec_for(self, plan: Plan, ranks: int, resumes: bool) -> JobSpec:
        """Return a run's spec. An experiment's runs go as far as their ranks decide, and no finding stops them."""
        spec = replace(self.spec, nproc=ranks or self.spec.nproc, warnings=())
        if resumes:
            arguments = spec.program.arguments + spec.restart_arguments
            spec = replace(spec, program=replace(spec.program, arguments=arguments))
        if plan.check:
            spec = replace(spec, stops_at=[], requires=[], max_steps=UNLIMITED)
        else:
            spec = replace(spec, max_steps=spec.max_steps or (UNLIMITED if plan.past_epochs else rehearsal.UPDATES))
            # Forked ranks share a hash seed, which would hide a model whose layout follows a set's order.
            spec = replace(spec, start="cold" if spec.start == "auto" else spec.start)
        if spec.checks:
            spec = replace(spec, environment={**spec.environment, **WITHOUT_COMPILER}, restart_arguments=())
        if self._sandbox:
            spec = replace(spec, environment={**spec.environment, **self._sandbox.environment, **held_back.VARIABLES})
        return replace(spec, nproc=1, gpus=spec.nproc) if self._spawns else spec

    def _run(self, spec: JobSpec, plan: Plan, bound: float) -> Run:
        if self._signal:
            interrupted = Verdict("interrupted", [], [facts.Interrupted(self._signal)], 128 + self._signal)
            verdict = word_verdict_safely(interrupted)
            self.reports.append(Report(verdict.exit_code, verdict))
            raise RunInterrupted
        folder, sandbox = self.new_folder(), self._sandbox
        if sandbox:
            plan = replace(plan, tmp=sandbox.tmp, real_devices=sandbox.real_devices)
        rehearsal.write(folder, "plan", plan)
        self._current, self._stop = Forked(spec, folder, self._stage.enclosure(spec)), None
        self._watch(self._current, folder, bound)
        cycle = _cycle_in(folder)
        self._trained_at, self._is_fresh = self._end_of_downloads(cycle), False
        if sandbox:
            sandbox.end_run(cycle.cut_at)
        self.reports.append(report := self._current.report())
        run = Run(folder, "ok", report.verdict.summary, cycle, Notes(folder, plan.tmp).read())
        self._stage.held_back += run.held_back
        if sandbox and (self._stop or report.verdict.kind == "crash"):
            stop = self._stop.verdict(report, sandbox) if self._stop else None
            if stop := stop or stops.in_place_of_crash(report.verdict, cycle, sandbox):
                self.reports[-1] = replace(report, verdict=stop, exit_code=stop.exit_code, findings=[], coverage=[])
                raise RunStopped
        if report.verdict.kind != "interrupted":
            errors = _ERROR_LINE.findall(report.verdict.traceback)
            return replace(run, ending="failed" if report.exit_code else "ok", error=errors[-1] if errors else "")
        if self._signal or not self._current.was_stopped:
            raise RunInterrupted
        return replace(run, ending="out_of_time", summary="")

    def _end_of_downloads(self, cycle: Cycle) -> float:
        """Return the time up to which new files count as downloads. A cut pass may write a cache with rows missing."""
        return min(cycle.trained_at, cycle.cut_at) if self._is_fresh and cycle.backwards else self._trained_at

    def _watch(self, forked: Forked, folder: str, bound: float) -> None:
        def refused(refusal: Refusal, thread: int) -> None:
            self._stop = self._stop or stops.Stop(refusal, thread, folder)

        sandbox, progress, request = self._sandbox, Progress(folder), Path(folder, KEEP_FILE)
        deadline = time.monotonic() + bound
        if sandbox:
            sandbox.on_refusal = refused
        while not forked.has_ended():
            if sandbox:
                sandbox.serve(_TICK)
            else:
                time.sleep(_TICK)
            if sandbox and request.exists():
                sandbox.keep(self._end_of_downloads(_cycle_in(folder)))
                request.unlink()
            if time.monotonic() > deadline or (self._stop and self._stop.is_ready):
                forked.stop()
            if news := progress.news():
                say(news)
