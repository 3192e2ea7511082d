"""Samples the main thread's stack from the probe's, to divide the timeline's stretches and to find costly lines."""

import functools
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from time import process_time
from types import CodeType

from ..origins import is_user_file
from ..protocol import counters
from ..protocol.probe import HotLines
from ..protocol.time_split import USES, HotLine, Use
from ..reaper import linux
from . import stacks
from .close_timing import CloseTiming
from .connection import Connection
from .pauses import Pauses, Statuses
from .timeline import AFTER_UPDATE, BACKWARD, BETWEEN_PASSES, DATA, FORWARD, SAVING, START_UP, STRETCHES, Timeline

_FIRST_SECONDS, _FIRST_GAP_ON_GPU, _FIRST_GAP, _LATER_GAP, _LONGEST_GAP = 20.0, 0.04, 0.1, 0.25, 1.0
_LONGEST_GAP_FROM, _LONGEST_GAP_FROM_ON_GPU = 60.0, 600.0  # seconds of training: by then the samples are many
_MOST_LINES, _NOTABLE, _CHANGE, _REGULAR = 2000, 0.05, 0.02, 10
_FIRST_TELLING, _TELLING_GROWTH = 4.5, 1.5
_SUSPENDED = 2.0
_USUAL: dict[int, Use] = {DATA: "data", SAVING: "saving"}
# What a frame anywhere in the stack says of it, by its file and function. The first that fits counts.
_SIGNS = {
    "left_out": r"torch/_dynamo/convert_frame|torch/_inductor/(compile_fx|async_compile)|triton/compiler/|/[bp]db\.py"
    r"|torch/utils/cpp_extension|pydevd\.py:do_wait|autotuner\.py:\w*bench",
    "saving": r"torch/serialization\.py:save$|distributed/checkpoint/state_dict_saver|safetensors/torch\.py:save",
    "data": r"torch/utils/data/",
    "averaging": r"distributed/distributed_c10d|parallel/distributed\.py:_(distributed_broadcast|sync_\w*buffers)",
    "compute": r"torch/(nn|optim|autograd|amp|_dynamo|_inductor|distributed|cuda)/|torch/(_tensor|functional)",
}


@functools.lru_cache(maxsize=4096)
def _sign_of(code: CodeType) -> str:
    place = f"{code.co_filename}:{code.co_name}"
    return next((sign for sign, pattern in _SIGNS.items() if re.search(pattern, place)), "")


def _usual_gap(age: float, *, is_on_gpu: bool) -> float:
    """Between samples. On the CPU the stretches say most of it."""
    if age < _FIRST_SECONDS:
        return _FIRST_GAP_ON_GPU if is_on_gpu else _FIRST_GAP
    grown = _LONGEST_GAP * age / (_LONGEST_GAP_FROM_ON_GPU if is_on_gpu else _LONGEST_GAP_FROM)
    return min(max(grown, _LATER_GAP), _LONGEST_GAP)


@dataclass
class _Line:
    seconds: float = 0.0
    steps: int = 0


class TimeSamples:
    def __init__(
        self, connection: Connection, timeline: Timeline, timing: CloseTiming, statuses: Callable[[], Statuses]
    ) -> None:
        self._connection, self._timeline, self._timing, self._statuses = connection, timeline, timing, statuses
        self.forget()

    def forget(self) -> None:
        self._seen: list[defaultdict[str, float]] = [defaultdict(float) for _ in STRETCHES]  # seconds by use
        self._lines: defaultdict[tuple[int, str, stacks.Site], _Line] = defaultdict(_Line)
        self._pending: defaultdict[tuple[int, str, stacks.Site | None], float] = defaultdict(float)
        self._pauses = Pauses(self._statuses)
        self._count = self._published_passes = self._pending_since = 0
        self._began = self._sampled_at = self._cpu_then = self.due = 0.0
        self._tell_at, self._told = _FIRST_TELLING, list[HotLine]()

    def sample_if_due(self, main_thread: int, now: float) -> None:
        timeline, timing = self._timeline, self._timing
        timeline.catch_up()
        if timeline.passes < START_UP:
            self.due = self._sampled_at = 0.0
            return
        if now < self.due:
            return
        gap, cpu = now - (self._sampled_at or now), process_time()
        held_the_gil = now - self.due > 0.9 * sys.getswitchinterval()  # as plain Python does, and torch does not
        was_suspended = gap > _SUSPENDED and cpu - self._cpu_then < gap / 20
        self._count, self._sampled_at, self._cpu_then = self._count + 1, now, cpu
        self._began = self._began or now
        unevenness = 0.6 + self._count**2 % 97 / 120  # or it could lock onto the step's rhythm
        self.due = now + unevenness * _usual_gap(now - self._began, is_on_gpu=timing.marks is not None)
        stretch, (signs, site) = timeline.stretch, _read_stack(main_thread)
        work = timing.marks.work_under_way() if timing.marks else None
        if was_suspended or "left_out" in signs:
            use = "left_out"
        else:
            use = work if work and work != "unmarked" else self._use(stretch, signs, site, held_the_gil)
        if timing.marks and timing.share < 1 and use != "left_out":
            timing.notice_long_steps()
            pause, is_among_marks = (
                self._pauses.look(timeline.since, now),
                work != "unmarked" if work else timing.is_timed,
            )
            if pause == "waiting" and not is_among_marks:
                use = "averaging"
            elif not (pause or timeline.is_evaluating):  # only marks can tell, and steps with them stand for the rest
                gap *= is_among_marks / timing.share
        self._settle()
        is_announced = use == "other" and self._connection.page.values[counters.PHASE_LIMIT]
        self._pending[stretch, use, None if is_announced else site] += gap

    def _settle(self) -> None:
        """Samples count once a backward pass has followed them, so that what comes after the last one stays out."""
        if self._pending_since == self._timeline.passes:
            return
        for (stretch, use, site), seconds in self._pending.items():
            self._seen[stretch][use] += seconds
            if site and (len(self._lines) < _MOST_LINES or (stretch, use, site) in self._lines):
                line = self._lines[stretch, use, site]
                line.seconds, line.steps = line.seconds + seconds, line.steps + 1
        self._pending.clear()
        self._pending_since = self._timeline.passes

    def _use(self, stretch: int, signs: set[str], site: stacks.Site | None, held_the_gil: bool) -> str:
        """By what the host does."""
        timeline, timing = self._timeline, self._timing
        if stretch in _USUAL:
            return _USUAL[stretch]
        if sign := next((sign for sign in _SIGNS if sign in signs), None):
            return sign
        if stretch in (FORWARD, BACKWARD):
            return "compute"
        if timing.marks and site and stacks.reads_a_tensor(site):  # for what was queued since the last mark
            return "averaging" if timing.follows_collective else "compute"
        # A loss, or a model without modules, calls torch straight from the script's own lines.
        may_compute = (stretch == BETWEEN_PASSES or not timeline.has_wrapper) and not held_the_gil
        return "compute" if may_compute and linux.is_main_thread_running(os.getpid()) else "other"

    def _scales(self) -> list[float]:
        """From sampled to exact seconds, for each stretch."""
        return [
            exact / (sum(seen.values()) or 1) for exact, seen in zip(self._timeline.settled, self._seen, strict=True)
        ]

    def _split(self) -> dict[str, float]:
        timeline, timing, split = self._timeline, self._timing, dict.fromkeys((*USES, "left_out"), 0.0)
        for stretch, scale in enumerate(self._scales()):
            for use, seconds in self._seen[stretch].items():
                split[use] += seconds * scale
            if not any(self._seen[stretch].values()):
                split[_USUAL.get(stretch, "other" if stretch == AFTER_UPDATE else "compute")] += timeline.settled[
                    stretch
                ]
        if timing.passes and not timing.marks:
            # Waits are uneven and the arithmetic is not, so that is what the timed passes stand for.
            computing = timing.compute / timing.passes * (timeline.passes - START_UP)
            waiting = min(max(timeline.settled[BACKWARD] - computing, 0), split["compute"])
            split["compute"], split["averaging"] = split["compute"] - waiting, split["averaging"] + waiting
        return split

    def publish(self, *, is_last: bool = False) -> None:
        timeline, values = self._timeline, self._connection.page.values
        timeline.catch_up()
        if timeline.passes > max(self._published_passes, START_UP):
            self._settle()
            self._published_passes, split = timeline.passes, self._split()
            updates = max(values[counters.UPDATES] - timeline.updates_before - 1, 0)
            for position, number in enumerate([*(split[use] for use in USES), updates, timeline.samples]):
                values[counters.TIME.start + position] = number
        total = sum(values[counters.TIME][: len(USES)])
        if total >= (_FIRST_TELLING if is_last else self._tell_at):
            self._tell_at = total * _TELLING_GROWTH
            self._tell_lines(total)

    def _tell_lines(self, total: float) -> None:
        scales, costs = self._scales(), defaultdict[tuple[str, stacks.Site], _Line](_Line)
        for (stretch, use, site), line in list(self._lines.items()):
            if stretch == BACKWARD and not self._timing.marks:
                use = "averaging"  # if any of it is
            costs[use, site].seconds += line.seconds * scales[stretch]
            costs[use, site].steps += line.steps
        hot = []
        for use in USES:
            own = [(site, line) for (each, site), line in costs.items() if each == use]
            for site, line in sorted(own, key=lambda pair: pair[1].seconds)[-1:]:
                if (share := min(line.seconds / total, 1)) >= _NOTABLE:
                    hot.append(HotLine(use, stacks.frames_at([site])[0], round(share, 3), line.steps))
        if len(hot) != len(self._told) or any(map(_differs, hot, self._told)):
            self._told = hot
            self._connection.send(HotLines(hot, self._timeline.workers, self._timeline.has_wrapper))


def _differs(now: HotLine, then: HotLine) -> bool:
    has_become_regular = then.steps < _REGULAR and now.steps > then.steps
    return now.frame != then.frame or abs(now.share - then.share) > _CHANGE or has_become_regular


def _read_stack(main_thread: int) -> tuple[set[str], stacks.Site | None]:
    """Its signs, and the innermost line of the user's."""
    frame, signs, site = stacks.innermost_frame(main_thread), set(), None
    while frame:
        code = frame.f_code
        signs.add(_sign_of(code))
        if site is None and is_user_file(code.co_filename):
            site = code.co_filename, frame.f_lineno or 0, code.co_name
        frame = frame.f_back
    return signs, site
