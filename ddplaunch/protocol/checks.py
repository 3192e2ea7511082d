"""What a check gives the supervisor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from .frames import Frame
from .observations import RankView
from .ring import Event
from .verdicts import CoverageState, Finding, Policy

Detector = Callable[[Sequence[RankView], Policy], list[Finding]]


@dataclass
class CheckResult:
    """The result of a check that can rule its mistake out. `detail` says what held, how far it looked, or why not."""

    state: CoverageState
    detail: str = ""
    findings: list[Finding] = field(default_factory=list)
    is_actionable: bool = False  # if not checked: it applies to this job, and the user could let it look

    @classmethod
    def found(cls, *findings: Finding) -> "CheckResult":
        return cls("found", findings=list(findings))


def worst_of(results: Sequence[CheckResult]) -> CheckResult:
    """Merge the results of several models or loaders. If some held and others were not checked, it partly held."""
    findings = [finding for result in results for finding in result.findings]
    first = {result.state: result for result in reversed(results)}
    if "held" in first and "not_checked" in first and "partly" not in first:
        first["partly"] = CheckResult("partly", f"{first['held'].detail} in part ({first['not_checked'].detail})")
    worst = next(first[state] for state in ("found", "partly", "held", "not_checked") if state in first)
    return replace(worst, findings=findings)


class Fold(Protocol):
    """Adds up one rank's events. It has no clock and does no I/O."""

    def take(self, event: Event) -> None: ...

    def show(self, view: RankView, sites: Mapping[int, list[Frame]]) -> None:
        """Put the result so far into the view."""


@dataclass(frozen=True)
class Check:
    find: Detector | None = None
    # The kinds of its findings that stand on the last screen. `--strict` stops at a mistake, and lets the rest pass.
    mistakes: tuple[str, ...] = ()
    wastes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    # A check that can rule its one mistake out has `examine` in place of `find`, and two texts for the last screen.
    examine: Callable[[Sequence[RankView], Policy], CheckResult] | None = None
    topic: str = ""
    held_text: str = ""
    fold: Callable[[], Fold] | None = None
