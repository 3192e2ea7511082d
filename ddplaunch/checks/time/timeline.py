"""Folds a rank's events into where its time has gone.

Events time the main thread's stretches exactly, and samples of its stack divide each stretch further. A GPU's host
runs ahead, so there the stretches say little, and samples of what the GPU was doing divide all the time but saving.
"""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, cast

from ...protocol import ring
from ...protocol.frames import Frame
from ...protocol.observations import RankView
from ...protocol.ring import Event
from ...protocol.time_split import USES, HotLine, TimeSplit, Use
from .records import SIGNS, START_UP, HotLines

Stretch = Literal["outside", "data", "forward", "backward", "saving"]

_USUAL: dict[Stretch, Use] = {"outside": "other", "data": "data", "saving": "saving"}  # the rest is "compute"
_MOST_LINES, _MOST_UNPLACED = 2000, 4096
_NOTABLE, _CHANGE, _REGULAR = 0.05, 0.02, 10
_FIRST_TELLING, _TELLING_GROWTH = 4.5, 1.5  # sampled seconds


@dataclass
class _Line:
    seconds: float = 0.0
    steps: int = 0  # the steps in which the line was seen


class Timeline:
    """Adds up where one rank's time has gone. Give `take` every event, in the ring's order."""

    def __init__(self) -> None:
        self._stretch: Stretch = "outside"
        self._since: float | None = None
        self._unplaced: deque[Event] = deque(maxlen=_MOST_UNPLACED)  # samples, until their stretch is known
        # Time counts once a backward pass has followed it, so that what comes after the last one stays out.
        self._pending = defaultdict[Stretch, float](float)
        self._pending_samples = defaultdict[tuple[Stretch, str, int], float](float)  # (stretch, use, site) -> seconds
        self._seconds = defaultdict[Stretch, float](float)
        self._lines = defaultdict[tuple[Stretch, str, int], _Line](_Line)
        self._passes = self._updates = self._samples = 0
        self._pending_updates = self._pending_samples_drawn = 0
        self._updates_then: float | None = None
        self._batches: Event | None = None  # the latest batch, counting all samples from its epoch in this step
        self._timed_passes, self._computing = 0, 0.0  # timed passes, and their CPU seconds before the wait for peers
        self._is_on_gpu = self._has_wrapper = self._is_ddp = False
        self._workers: int | None = None
        self._tell_at, self._told = _FIRST_TELLING, list[HotLine]()

    def take(self, event: Event) -> None:
        if event.kind == ring.GAP:
            self._since = self._updates_then = None
        elif event.kind == ring.STACK_SAMPLE:
            self._unplaced.append(event)
        elif event.is_main_thread:
            self._take_from_main_thread(event)

    def _take_from_main_thread(self, event: Event) -> None:
        if event.kind in (ring.BATCH, ring.SAVE):
            self._advance(event.value, self._stretch)
            self._advance(event.at, "data" if event.kind == ring.BATCH else "saving")
        if event.kind == ring.BATCH and event.count:
            earlier = self._batches.count if self._batches and self._batches.subject == event.subject else 0
            self._batches = event._replace(count=earlier + event.count)  # a validation's samples stay out
        elif event.kind in (ring.FORWARD, ring.UNAVERAGED_FORWARD):
            self._advance(event.at, self._stretch)
            self._stretch, self._has_wrapper = "forward", True
            self._is_ddp |= bool(event.value)
        elif event.kind == ring.BACKWARD:
            self._backward_begins(event)
        elif event.kind == ring.GRADIENTS_COMPUTED and self._since is not None and self._passes >= START_UP:
            self._timed_passes += 1
            self._computing += event.at - self._since
        elif event.kind == ring.BACKWARD_ENDS:
            self._advance(event.at, self._stretch)
            self._stretch = "outside"
            self._is_on_gpu |= bool(event.subject)
            self._settle()

    def _advance(self, until: float, stretch: Stretch) -> None:
        while self._unplaced and self._unplaced[0].at <= until:
            sample = self._unplaced.popleft()
            self._pending_samples[stretch, self._use_of(sample, stretch), sample.detail] += sample.value
        if self._since is not None:
            self._pending[stretch] += max(until - self._since, 0)
        self._since = max(until, self._since or 0)

    def _use_of(self, sample: Event, stretch: Stretch) -> str:
        sign = SIGNS[sample.subject]
        if sign != "left_out" and (stretch == "saving" or (stretch == "data" and not sample.count)):
            return stretch
        if sign == "native":  # a loss, or a model without modules
            return "compute" if stretch != "outside" or not self._has_wrapper else "other"
        return "compute" if sign == "other" and stretch == "backward" else sign

    def _backward_begins(self, event: Event) -> None:
        self._advance(event.at, self._stretch)
        self._stretch = "backward"
        if self._updates_then is not None:
            self._pending_updates += int(event.value - self._updates_then)
        self._updates_then = event.value
        if self._batches:
            self._pending_samples_drawn += self._batches.count
            self._workers, self._batches = self._batches.detail, None

    def _settle(self) -> None:
        self._passes += 1
        if self._passes > START_UP:
            self._updates += self._pending_updates
            self._samples += self._pending_samples_drawn
            for stretch, seconds in self._pending.items():
                self._seconds[stretch] += seconds
            for (stretch, use, site), seconds in self._pending_samples.items():
                has_room = len(self._lines) < _MOST_LINES or (stretch, use, site) in self._lines
                line = self._lines[stretch, use, site if has_room else 0]
                line.seconds += seconds
                line.steps += 1
        self._pending_updates = self._pending_samples_drawn = 0
        self._pending.clear()
        self._pending_samples.clear()

    # ---- The result

    def _pool(self, stretch: Stretch) -> Stretch:
        """The stretches of one pool are divided together."""
        return "outside" if self._is_on_gpu and stretch != "saving" else stretch

    def _exact_and_sampled(self) -> dict[Stretch, tuple[float, float]]:
        """The seconds of each pool, without compiling and debugging."""
        exact, sampled = defaultdict[Stretch, float](float), defaultdict[Stretch, float](float)
        for stretch, seconds in self._seconds.items():
            exact[self._pool(stretch)] += seconds
        for (stretch, use, _), line in self._lines.items():
            if use == "left_out":
                exact[self._pool(stretch)] -= line.seconds
            else:
                sampled[self._pool(stretch)] += line.seconds
        return {pool: (max(seconds, 0), sampled[pool]) for pool, seconds in exact.items()}

    def show(self, view: RankView, sites: Mapping[int, list[Frame]]) -> None:
        pools, split = self._exact_and_sampled(), dict.fromkeys(cast(tuple[str, ...], USES), 0.0)
        costs = defaultdict[tuple[str, int], _Line](_Line)
        for pool, (exact, sampled) in pools.items():
            if not sampled:
                split[_USUAL.get(pool, "compute")] += exact
        for (stretch, use, site), line in self._lines.items():
            exact, sampled = pools.get(self._pool(stretch), (0, 0))
            if use != "left_out" and sampled:
                split[use] += line.seconds * exact / sampled
                cost = costs["averaging" if stretch == "backward" and not self._is_on_gpu else use, site]
                cost.seconds += line.seconds * exact / sampled
                cost.steps += line.steps
        if self._timed_passes and not self._is_on_gpu:
            # Waits are uneven and the arithmetic is not, so that is what the timed passes stand for.
            computing = self._computing / self._timed_passes * (self._passes - START_UP)
            waiting = min(max(pools.get("backward", (0, 0))[0] - computing, 0), split["compute"])
            split["compute"] -= waiting
            split["averaging"] += waiting
        seconds = [round(spent, 3) for spent in split.values()]
        sampled = sum(sampled for _, sampled in pools.values())
        is_known = any(seconds) and (pools.get("outside", (0, 0))[1] or not self._is_on_gpu)
        view.time = TimeSplit(seconds, self._updates, self._samples) if is_known else None
        if view.time and sampled >= (_FIRST_TELLING if view.ending else self._tell_at):
            self._tell_at = sampled * _TELLING_GROWTH
            self._tell_lines(view, _hot_lines(costs, view.time.total, sites))

    def _tell_lines(self, view: RankView, hot: list[HotLine]) -> None:
        """Keep the hot lines only when they change, since each record goes to node 0."""
        if len(hot) != len(self._told) or any(map(_differs, hot, self._told)):
            self._told = hot
            view.keep(HotLines(hot, self._workers, self._is_ddp))


def _hot_lines(costs: Mapping[tuple[str, int], _Line], total: float, sites: Mapping[int, list[Frame]]) -> list[HotLine]:
    hot = []
    for use in USES:
        own = [(sites[site][0], line) for (kind, site), line in costs.items() if kind == use and sites.get(site)]
        if own:
            frame, line = max(reversed(own), key=lambda pair: pair[1].seconds)
            if (share := min(line.seconds / total, 1)) >= _NOTABLE:
                hot.append(HotLine(use, frame, round(share, 3), line.steps))
    return hot


def _differs(now: HotLine, then: HotLine) -> bool:
    has_become_regular = then.steps < _REGULAR and now.steps > then.steps
    return now.frame != then.frame or abs(now.share - then.share) > _CHANGE or has_become_regular
