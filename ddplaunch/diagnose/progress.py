"""What counts as a rank's progress, and how long it has been without. No I/O; time is an argument."""

from dataclasses import dataclass

_MAIN_READ_TRICKLE = 4_000  # bytes a second: less is a loop that polls a file
_BACKGROUND_TRICKLE = 64_000


@dataclass(frozen=True)
class Traffic:
    """Byte counts that only grow."""

    output: int
    main_read: int = 0
    main_written: int = 0
    written: int = 0  # written by any thread of the rank's process
    everything: int = 0  # read or written by any of its threads or descendants


def is_work(before: Traffic, after: Traffic, seconds: float) -> bool:
    background_wrote = after.written > before.written
    return (
        after.main_written > before.main_written
        or (after.output > before.output and not background_wrote)  # a child wrote, or a rank without a probe
        or after.main_read - before.main_read > _MAIN_READ_TRICKLE * seconds
        or after.everything - before.everything > _BACKGROUND_TRICKLE * seconds
    )


class ProgressClock:
    """Times how long one rank has been without progress. Give it the counters, and the traffic when it wants it."""

    def __init__(self, now: float) -> None:
        self._last_progress = self._last_look = now
        self._counters = 0.0
        self._traffic: Traffic | None = None
        self.longest_gap = 0.0

    @property
    def quiet(self) -> float:
        """The silence ends at the last look at the traffic, so that work done since then never counts as silence."""
        return max(self._last_look - self._last_progress, 0.0)

    def see_counters(self, counters: float, now: float) -> bool:
        if counters == self._counters:
            return False
        self._counters, self._traffic = counters, None
        self._progressed(now)
        return True

    def wants_traffic(self, output: int, now: float) -> bool:
        """Looking costs several reads of /proc, so the longer the silence, the less often."""
        if self._traffic is None or output != self._traffic.output:
            return True
        return now - self._last_look >= min(self.quiet / 12, 2.0)

    def see_traffic(self, traffic: Traffic, now: float) -> bool:
        before, seconds = self._traffic, now - self._last_look
        self._traffic = traffic
        if before is None:  # what it did since its counters moved is unknown, so it gets the benefit of the doubt
            self._last_progress = self._last_look = now
            return False
        self._last_look = now
        if worked := is_work(before, traffic, seconds):
            self._progressed(now)
        return worked

    def pause(self, seconds: float, now: float) -> None:
        self._last_progress = min(self._last_progress + seconds, now)

    def _progressed(self, now: float) -> None:
        self.longest_gap = max(self.longest_gap, now - self._last_progress)
        self._last_progress = self._last_look = now
