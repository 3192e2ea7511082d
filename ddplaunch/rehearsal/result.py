"""What a check's experiment returns."""

from dataclasses import dataclass, field

from ..protocol.checks import CheckResult
from ..protocol.frames import Frame


@dataclass
class Result:
    check: CheckResult
    frame: Frame | None = None  # the script's line that a finding is about
    details: list[str] = field(default_factory=list)  # more lines for the check's row of the table


def cannot_tell(why: str) -> Result:
    return Result(CheckResult("not_checked", why))
