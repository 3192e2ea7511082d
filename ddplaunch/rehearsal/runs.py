"""Makes a rehearsal's runs, one after another. Each is an ordinary job."""

import contextlib
import signal
import sys
import tempfile
from dataclasses import fields, replace
from typing import NoReturn

from ..errors import LaunchError
from ..job.spec import JobSpec
from ..protocol import rehearsal
from ..protocol.rehearsal import UNLIMITED, Cycle, Plan, RowState, Run
from ..render import screen
from ..render.last_screen import render_remark
from ..runs.report import Report
from ..words import count
from .forked import Forked
from .stage import Stage

_LEAST_BOUND, _BOUND_IN_RUNS = 60.0, 3  # for a run with whole epochs: seconds, and times the run before it
_WITHOUT_COMPILER = {"TORCH_COMPILE_DISABLE": "1", "TORCHDYNAMO_DISABLE": "1"}


class RunFailed(Exception):
    """The last run's report is the verdict. The text says when it failed, if that is not plain."""

    state: RowState = "failed"
    why = "a run failed"  # that later checks were not made


def say(text: str) -> None:
    with contextlib.suppress(OSError, LaunchError):
        print(render_remark(text, screen.columns() if sys.stderr.isatty() else 0), file=sys.stderr, flush=True)


def _merged(cycles: list[Cycle]) -> Cycle:
    return Cycle(*(max(vars(each)[field.name] for each in (Cycle(), *cycles)) for field in fields(Cycle)))


class Runs:
    def __init__(self, spec: JobSpec, stage: Stage) -> None:
        self.spec, self._stage = spec, stage
        self.real_ranks, self.restart_arguments = spec.real_ranks, spec.restart_arguments
        self.reports: list[Report] = []
        self.restored: list[str] = []
        self._spawns = False
        self._current: Forked | None = None
        self._signal = 0
        for signum in {*spec.stop_signals, signal.SIGUSR1, signal.SIGUSR2}:
            if signal.getsignal(signum) != signal.SIG_IGN:
                signal.signal(signum, self._pass_on)

    def _pass_on(self, signum: int, _: object) -> None:
        """A terminal sends Ctrl-C to both of us, and the supervisor takes two signals at once for one."""
        self._signal = self._signal or (signum if signum in self.spec.stop_signals else 0)
        if self._current:
            self._current.signal(signum)

    def say(self, text: str) -> None:
        say(text)

    def new_folder(self) -> str:
        return tempfile.mkdtemp(prefix="run-", dir=self._stage.folder)

    def undo(self) -> None:
        self.restored += self._stage.undo().restored

    def fail(self, when: str = "") -> NoReturn:
        raise RunFailed(when)

    def run(self, plan: Plan, *, ranks: int = 0, resumes: bool = False, is_bounded: bool = False) -> Run:
        if self.spec.checks:
            plan = replace(plan, ranks=ranks or self.spec.nproc, real_ranks=self.real_ranks)
        run = self._run(self._spec_for(plan, ranks, resumes), plan, is_bounded=is_bounded)
        is_nested = any(each.kind == "nested_job" for each in self.reports[-1].findings)
        if (run.cycle.spawns or is_nested) and not self._spawns:
            gpus = count(ranks or self.spec.nproc, "GPU")
            say(f"the script spawns its own workers, so it runs as one process that sees {gpus}")
            self._spawns = True
            self.undo()
            run = self._run(self._spec_for(plan, ranks, resumes), plan, is_bounded=is_bounded)
        return run

    def _spec_for(self, plan: Plan, ranks: int, resumes: bool) -> JobSpec:
        """A check's own runs go as far as their ranks say, and no finding stops them."""
        spec = replace(
            self.spec, nproc=ranks or self.spec.nproc, warnings=() if self.spec.checks else self.spec.warnings
        )
        if resumes:
            spec = replace(
                spec, program=replace(spec.program, arguments=spec.program.arguments + self.restart_arguments)
            )
        if plan.check:
            spec = replace(spec, stops_at=[], requires=[], max_steps=UNLIMITED)
        else:
            spec = replace(spec, max_steps=spec.max_steps or (UNLIMITED if plan.past_epochs else rehearsal.UPDATES))
            # Forked ranks share a hash seed, which would hide a model whose layout follows a set's order.
            spec = replace(spec, start="cold" if spec.start == "auto" else spec.start)
        if spec.checks:
            spec = replace(spec, environment={**spec.environment, **_WITHOUT_COMPILER}, restart_arguments=())
        return replace(spec, nproc=1, gpus=spec.nproc) if self._spawns else spec

    def _fork(self, spec: JobSpec, plan: Plan) -> Forked:
        folder = self.new_folder()
        rehearsal.write(folder, "plan", replace(plan, undo_folder=self._stage.undo_folder))
        return Forked(spec, folder)

    def _run(self, spec: JobSpec, plan: Plan, *, is_bounded: bool) -> Run:
        if self._signal:
            raise KeyboardInterrupt
        self._current = self._fork(spec, plan)
        is_in_time = self._current.run(
            max(_LEAST_BOUND, _BOUND_IN_RUNS * self.reports[-1].seconds) if is_bounded else None
        )
        self._stage.undo_inner_logs()
        folder, report = self._current.folder, self._current.report()
        self.reports.append(report)
        cycle = _merged(list(rehearsal.read_all(folder, "cycle", Cycle).values()))
        if report.verdict.kind == "interrupted" and (self._signal or is_in_time):
            self.fail()
        if report.verdict.kind == "interrupted":
            return Run(folder, "out_of_time", "", cycle)
        return Run(folder, "failed" if report.exit_code else "ok", report.verdict.summary, cycle)
