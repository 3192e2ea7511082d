"""After a success: how long the processes that the script has left behind may go on. One may be uploading a checkpoint.

All are waited for while any of them writes or sends, since an idle one may be the shell or the daemon that it needs.
"""

from dataclasses import dataclass, field

from ..protocol.codec import Message
from ..protocol.facts import AwaitingLeftovers
from ..protocol.observations import EndedProcess
from .bulk import BulkMeter
from .commands import Say
from .events import Leftover
from .rules import Rules

_LONGEST_STEP = 1.0  # a longer gap means that we were suspended, and perhaps they were too
_STALE = 2.0
_STARTING_UP = 1.0  # what is written this early may be a helper's answer to the ranks' end


@dataclass
class Watched:
    latest: Leftover
    meter: BulkMeter = field(default_factory=BulkMeter)
    worked_at: float | None = None


@dataclass
class LeftoverWait:
    """The wait for leftover processes. Its times are by its own `clock`, which starts at 0."""

    now: float
    clock: float = 0.0
    seen_at: float | None = None
    processes: dict[int, Watched] = field(default_factory=dict)
    worked_at: float = 0.0
    doubted_at: float | None = None
    is_mentioned: bool = False

    def _advance_clock(self, now: float) -> None:
        self.clock, self.now = self.clock + min(now - self.now, _LONGEST_STEP), now

    def see(self, leftovers: list[Leftover], now: float) -> None:
        self._advance_clock(now)
        elapsed, self.seen_at = self.clock - (self.seen_at or 0.0), self.clock
        self.processes = {seen.pid: self.processes.get(seen.pid) or Watched(seen) for seen in leftovers}
        for leftover in leftovers:
            watched = self.processes[leftover.pid]
            watched.latest = leftover
            if watched.meter.is_bulk(leftover.moved, elapsed):
                watched.worked_at = self.worked_at = self.clock
            if leftover.may_go_on:
                self.doubted_at = self.clock

    def is_over(self, now: float, rules: Rules, out: list[Message]) -> bool:
        self._advance_clock(now)
        if self.seen_at is not None and not self.processes:
            return True
        if self.processes and self.clock >= rules.timings.mention_leftovers and not self.is_mentioned:
            self.is_mentioned = True
            out.append(Say(AwaitingLeftovers([watched.latest.name for watched in self.processes.values()])))
        return self.clock >= rules.leftover_timeout or self.clock - self.worked_at > self._allowed_pause(rules)

    def _allowed_pause(self, rules: Rules) -> float:
        shortest, longest = rules.timings.idle_leftover, rules.timings.pausing_leftover
        is_unseen = self.clock - (self.seen_at or 0.0) > _STALE
        is_in_doubt = self.doubted_at is not None and self.clock - self.doubted_at < shortest
        has_shown_work = self.worked_at > _STARTING_UP
        return longest if is_unseen or is_in_doubt or has_shown_work else shortest

    def remaining(self, rules: Rules) -> list[EndedProcess]:
        busy_since = self.clock - rules.timings.idle_leftover
        return [
            EndedProcess(
                pid, process.latest.name, was_busy=process.worked_at is not None and process.worked_at >= busy_since
            )
            for pid, process in self.processes.items()
        ]
