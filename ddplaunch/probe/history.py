"""Turns the flight recorder's entries into a history: which line called each collective, and in which step."""

import bisect
import itertools
import sys
from collections import defaultdict, deque
from collections.abc import Sequence
from time import time_ns
from types import CodeType, FrameType
from typing import Any

from ..origins import is_user_file
from ..protocol import counters
from ..protocol.frames import Frame
from ..protocol.history import Caller, GroupHistory, History
from ..protocol.observations import Group
from . import stacks
from .connection import Connection
from .entries import size_of
from .recorder import Entry

_BEFORE, _AFTER = 500, 50  # calls kept around the first that is unfinished
_MOST_FRAMES = 10
_WRAPPERS = ("nn/parallel/distributed.py", "distributed/fsdp/", "distributed/_composable/fsdp/")


class CallLog:
    """What the recorder lacks: when each backward pass began, and the latest calls' lines without naming every frame.

    That takes about a second, which a rank that exits in good health must not pay.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.forget()

    def forget(self) -> None:
        self.backward_times: deque[int] = deque(maxlen=4096)  # one for each that the page counts
        self._calls: deque[tuple[int, list[tuple[CodeType, int]]]] = deque(maxlen=64)

    def collective_begins(self, *_: Any) -> None:
        frame: FrameType | None = sys._getframe(1)
        sites = []
        while frame:
            if is_user_file(frame.f_code.co_filename):
                sites.append((frame.f_code, frame.f_lasti))  # its line is slow to work out
            frame = frame.f_back
        self._calls.append((time_ns(), sites))

    def history(self, entries: Sequence[Entry], groups: Sequence[Group], generation: int) -> History:
        by_group: dict[tuple[str, str], dict[int, Entry]] = defaultdict(dict)
        for entry in entries:
            backend, _, name = entry["profiling_name"].partition(":")
            if not (entry.get("is_p2p") or name.startswith(("send", "recv"))):
                # A batch's parts share a number. So does a batch of sends, with the collective before it.
                by_group[f"{generation}.{entry['process_group'][0]}", backend].setdefault(
                    entry["collective_seq_id"], entry
                )
        history, known = History(), dict[object, int]()
        backwards = list(self.backward_times)
        forgotten = int(self._connection.page.values[counters.BACKWARDS]) - len(backwards)
        lines = self._lines_of(entries)
        comparable = [group for group in groups if group.comparable and by_group[group.name, group.backend]]
        for group in sorted(comparable, key=lambda group: _latest(by_group[group.name, group.backend])):
            own = by_group[group.name, group.backend]
            middle = min(group.pending.seq, max(own)) if group.pending else max(own)
            first = min(itertools.takewhile(own.__contains__, range(middle, middle - _BEFORE, -1)), default=middle)
            history.groups.append(told := GroupHistory(group.name, group.backend, group.members, first, [], []))
            for seq in itertools.takewhile(own.__contains__, range(first, middle + _AFTER)):
                entry = own[seq]
                places = _places_in(entry) if "frames" in entry else lines.get(id(entry), ())
                key = entry["profiling_name"], size_of(entry), places, entry.get("thread_name")
                if key not in known:
                    known[key] = len(history.callers)
                    history.callers.append(_caller(entry, stacks.frames_at(list(places))))
                told.calls.append(known[key])
                told.steps.append(forgotten + bisect.bisect(backwards, entry["time_created_ns"]))
        return history

    def _lines_of(self, entries: Sequence[Entry]) -> dict[int, tuple[stacks.Site, ...]]:
        """By the id of the entry that each noted call went on to make."""
        ordered = sorted(entries, key=lambda entry: entry["time_created_ns"])
        times, found = [entry["time_created_ns"] for entry in ordered], {}
        for time, sites in list(self._calls):
            if (following := bisect.bisect_left(times, time)) < len(times):
                found[id(ordered[following])] = tuple(stacks.site_of(*site) for site in reversed(sites))
        return found


def _latest(entries: dict[int, Entry]) -> int:
    return int(entries[max(entries)]["time_created_ns"])


def _places_in(entry: Entry) -> tuple[stacks.Site, ...]:
    return tuple((frame["filename"], frame["line"], frame["name"]) for frame in reversed(entry["frames"]))


def _caller(entry: Entry, frames: list[Frame]) -> Caller:
    caller = caller_at(frames)
    caller.name, caller.size = entry["profiling_name"].partition(":")[2], size_of(entry)
    if entry.get("thread_name", "").startswith("pt_autograd") or ("frames" in entry and not frames):
        caller.frames, caller.by = [], "backward"  # on a GPU's own thread, whose stack does not reach the script
    return caller


def caller_at(frames: list[Frame]) -> Caller:
    """As far as a stack tells."""
    own = [frame for frame in frames if frame.user][-_MOST_FRAMES:]
    in_torch = [frame for frame in frames if "/torch/" in frame.file and not frame.user]
    library = [frame for frame in frames if frame not in in_torch][-1:]
    caller = Caller("", 0, own + [frame for frame in library if "-packages/" in frame.file])
    if any(frame.function == "_engine_run_backward" for frame in in_torch):
        inside = itertools.takewhile(lambda frame: frame.function != "_engine_run_backward", frames)
        caller.frames, caller.by = [frame for frame in inside if frame.user][-_MOST_FRAMES:], "backward"
    elif any("pre_forward" in frame.function and part in frame.file for frame in in_torch for part in _WRAPPERS):
        caller.by = "forward"
    if frames and frames[0].function == "_bootstrap" and frames[0].file.endswith("threading.py"):
        caller.thread = "async_save" if any("distributed/checkpoint/" in frame.file for frame in frames) else "other"
    return caller
