"""How a command ends, given how its jobs and it itself have ended."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..protocol.observations import EndedProcess
from ..protocol.verdicts import EXIT_CODES
from ..runs.report import Report, VerdictReport
from ..words import count, signal_name
from . import advice
from .messages import NotTaken


@dataclass
class EndedJob:
    program: list[str]
    code: int
    report: Report | None = None
    error: str = ""  # why there is no report
    supervisor: int = 0  # its pid


@dataclass
class CommandResult:
    """What the front has seen of a command. The front fills it in while the command runs."""

    jobs: list[EndedJob] = field(default_factory=list)
    not_taken: list[NotTaken] = field(default_factory=list)
    code: int | None = None  # the command's own exit code; negative for a signal
    stop_signal: int = 0
    ended: list[EndedProcess] = field(default_factory=list)  # what the command left behind, and we ended
    survivors: list[str] = field(default_factory=list)
    signalled: set[int] = field(default_factory=set)  # the supervisors that their own launcher has stopped

    @property
    def dismissed(self) -> list[EndedJob]:
        """The jobs that a successful command has stopped, as it would a server that it no longer needs."""
        if self.code != 0 or self.stop_signal:
            return []
        return [job for job in self.jobs if job.supervisor in self.signalled]

    @property
    def failures(self) -> list[EndedJob]:
        """The failed jobs, except those that the command has dismissed, or has tried again with success."""
        jobs = [job for job in self.jobs if job not in self.dismissed]
        return [job for at, job in enumerate(jobs) if job.code and not _has_passed(job, jobs[at + 1 :])]

    @property
    def unwatched(self) -> NotTaken | None:
        return next(iter(self.not_taken), None if self.jobs else NotTaken(*advice.NO_LAUNCH))

    def own_verdict(self, *, must_watch: bool) -> VerdictReport | None:
        """Return the verdict for a command with no failed job, or None if the jobs' last screens have said it all."""
        if self.stop_signal:
            summary = f"the command was stopped by {signal_name(self.stop_signal)}"
            return VerdictReport("interrupted", [], summary, 128 + self.stop_signal)
        unwatched = self.unwatched
        if must_watch and unwatched and (self.not_taken or not self.code):
            details = ["--smoke, --check, --strict, --require and --max-steps cannot work without the probe."]
            return VerdictReport("finding", [], unwatched.what, EXIT_CODES["finding"], details, [unwatched.fix])
        details = [f"{missed.what[0].upper()}{missed.what[1:]}. {missed.fix}" for missed in self.not_taken]
        if self.code:
            how = f"exited with code {self.code}" if self.code > 0 else f"was killed by {signal_name(-self.code)}"
            when = ", though no job that ddplaunch ran has failed" if self.jobs else ", and had handed over no ranks"
            code = self.code if self.code > 0 else 128 - self.code
            return VerdictReport("crash", [], f"the command {how}{when}", code, details)
        if unwatched:
            return VerdictReport("ok", [], unwatched.what, 0, details[1:], [unwatched.fix])
        if self.dismissed:
            summary = f"the command has finished; a signal to the launcher stopped {count(len(self.dismissed), 'job')}"
            return VerdictReport("ok", [], summary, 0)
        return None


def _has_passed(job: EndedJob, later: Sequence[EndedJob]) -> bool:
    return any(other.program == job.program and not other.code for other in later)
