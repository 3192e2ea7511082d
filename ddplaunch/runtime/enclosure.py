"""What a rehearsal gives each of its runs, in place of what a supervisor makes for itself."""

from dataclasses import dataclass

from ..runs.records import RunRecord


@dataclass(frozen=True)
class Enclosure:
    record: RunRecord | None  # the record of the whole rehearsal
    scratch: str
    log_root: str
    wrapper: list[str]  # goes in front of the keeper's command, and so encloses every process of the job
