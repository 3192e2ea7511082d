"""`ddplaunch profile`: counts the main thread's stacks from the probe's thread."""

from collections import Counter

from ..protocol.frames import Frame
from ..protocol.probe import ProfileAnswer
from ..protocol.time_split import Profile
from . import stacks
from .connection import Connection

_GAP = 0.01
_MOST_STACKS = 500


def _as_profile(counts: Counter[tuple[stacks.Site, ...]]) -> Profile:
    positions: dict[Frame, int] = {}
    kept = counts.most_common(_MOST_STACKS)
    paths = [
        [positions.setdefault(frame, len(positions)) for frame in stacks.frames_at(list(sites))] for sites, _ in kept
    ]
    return Profile(list(positions), paths, [count for _, count in kept])


class Profiler:
    """Counts samples of the main thread's stack, and sends them when time is up. Only the probe's thread enters it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._counts = Counter[tuple[stacks.Site, ...]]()
        self._until = self._sampled_at = self.due = 0.0

    def begin(self, seconds: float, now: float) -> None:
        self._counts.clear()
        self._until, self._sampled_at, self.due = now + seconds, now, now + _GAP

    def sample_if_due(self, main_thread: int, now: float) -> None:
        if not self.due or now < self.due:
            return
        stack = stacks.of_threads(main_thread, others=False)[main_thread]
        # A call that holds the GIL keeps this thread waiting, and must count for all of that time.
        samples = round((now - self._sampled_at) / _GAP)
        self._counts[tuple((at.file, at.line, at.code.co_name) for at in stack)] += samples
        self._sampled_at, self.due = now, now + _GAP
        if now >= self._until:
            self._connection.send(ProfileAnswer("profile", _as_profile(self._counts)))
            self.due = 0.0
