"""Turns the flight recorder's entries into a history: which line called each collective, and in which step."""

import bisect
import functools
import itertools
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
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
from .tensors.gate import Gate
from .torch_api import signs
from .torch_api.entries import RecordedOperation
from .windows import Windows

_BEFORE, _AFTER = 500, 50  # calls kept around the first that is unfinished
_MOST_FRAMES, _MOST_SHAPES = 10, 1024
_WRAPPERS = ("nn/parallel/distributed.py", "distributed/fsdp/", "distributed/_composable/fsdp/")


@functools.cache
def _number_of(dtype: Any) -> int:
    name = str(dtype).removeprefix("torch.")
    return counters.DTYPES.index(name) if name in counters.DTYPES else 0


class CallLog:
    """Notes the line of each recent collective. Hooks write it on the script's threads; the probe's thread reads.

    The flight recorder takes about a second to resolve its stacks, which a rank that exits in good health must not pay.
    Nor does the recorder know when each backward pass began.
    """

    def __init__(self, connection: Connection, windows: Windows, gate: Gate, backward_times: deque[int]) -> None:
        self._values, self._windows, self._gate = connection.page.values, windows, gate
        self._backward_times = backward_times  # the start of each pass that the page counts
        self._calls: deque[tuple[int, list[tuple[CodeType, int]]]] = deque(maxlen=64)
        self._last_handled = id(None)
        # `on_handled` is called when collectives begin, or cease, to be called while an exception is being handled.
        self.on_handled: Callable[[BaseException | None], None] = lambda error: None
        self.has_captured_calls = False
        self.calls = 0
        self.exchanges = 0  # calls with tensors, so all but barriers
        self._update, self._calls_in_update = 0, 0
        self._most_elements = 0
        self.sent_shapes: dict[tuple[int, ...], float] = {}  # float tensor's shape -> updates at its latest call

    def collective_begins(self, tensor: Any = None, param_name: str = "tensor") -> None:
        """Most collectives call the hooked function, which unlike them can be wrapped without a graph break."""
        if param_name == "tensor":  # FSDP's many calls pass another name
            frame: FrameType | None = sys._getframe(1)
            sites = []
            while frame:
                if is_user_file(frame.f_code.co_filename):
                    sites.append((frame.f_code, frame.f_lasti))  # a line number is slow to work out
                frame = frame.f_back
            self._calls.append((time_ns(), sites))
        self.calls += 1
        is_same_update = self._update == self._windows.updates
        self._update, self._calls_in_update = self._windows.updates, self._calls_in_update + 1 if is_same_update else 1
        if hasattr(tensor, "shape"):
            self.exchanges += 1
            elements = tensor.numel()
            self._values[counters.EXCHANGES], self._values[counters.LAST_ELEMENTS] = self.exchanges, elements
            if elements > self._most_elements:
                self._most_elements = elements
            self._values[counters.LAST_DTYPE] = _number_of(tensor.dtype)
        if hasattr(tensor, "shape") and tensor.is_floating_point():
            self.sent_shapes[tensor.shape] = self._values[counters.UPDATES]
            if len(self.sent_shapes) > _MOST_SHAPES:
                del self.sent_shapes[next(iter(self.sent_shapes))]
        self.has_captured_calls |= self._gate.is_capturing
        error = sys.exc_info()[1]
        if id(error) != self._last_handled and threading.current_thread() is threading.main_thread():
            self._last_handled = id(error)
            self.on_handled(error)
        if self._windows.on_collective:
            self._windows.on_collective()

    def take_most_elements(self) -> int:
        """The size of the largest tensor that the script has exchanged since the last call."""
        elements, self._most_elements = self._most_elements, 0
        return elements

    def calls_in_this_update(self) -> int:
        return self._calls_in_update if self._update == self._windows.updates else 0

    def history(self, groups: Sequence[Group], operations: Sequence[Sequence[RecordedOperation]]) -> History:
        """Build the history that the supervisor is sent. `operations` has a list for each of the groups."""
        history, known = History(), dict[object, int]()
        backwards = list(self._backward_times)
        forgotten = int(self._values[counters.BACKWARDS]) - len(backwards)
        lines = self._lines_of([operation for own in operations for operation in own])
        by_seq = ({operation.seq: operation for operation in own if operation.peer is None} for own in operations)
        comparable = [(group, own) for group, own in zip(groups, by_seq, strict=True) if group.comparable and own]
        for group, own in sorted(comparable, key=lambda pair: pair[1][max(pair[1])].time_ns):
            middle = min(group.pending.seq, max(own)) if group.pending else max(own)
            first = min(itertools.takewhile(own.__contains__, range(middle, middle - _BEFORE, -1)), default=middle)
            history.groups.append(told := GroupHistory(group.name, group.backend, group.members, first, [], []))
            for seq in itertools.takewhile(own.__contains__, range(first, middle + _AFTER)):
                call = own[seq]
                places = lines.get(id(call), ()) if call.frames is None else tuple(call.sites)
                key = call.name, call.size, places, call.is_from_autograd
                if key not in known:
                    known[key] = len(history.callers)
                    history.callers.append(_caller(call, stacks.frames_at(list(places))))
                told.calls.append(known[key])
                told.steps.append(forgotten + bisect.bisect(backwards, call.time_ns))
        return history

    def _lines_of(self, operations: Sequence[RecordedOperation]) -> dict[int, tuple[stacks.Site, ...]]:
        """The lines of the noted calls, by the id of the operation that each went on to make."""
        ordered = sorted(operations, key=lambda operation: operation.time_ns)
        times, found = [operation.time_ns for operation in ordered], {}
        for time, sites in list(self._calls):
            if (following := bisect.bisect_left(times, time)) < len(times):
                found[id(ordered[following])] = tuple(stacks.site_of(*site) for site in reversed(sites))
        return found


def _caller(call: RecordedOperation, frames: list[Frame]) -> Caller:
    caller = caller_at(frames)
    caller.name, caller.size = call.name, call.size
    if call.is_from_autograd or (call.frames is not None and not frames):
        caller.frames, caller.by = [], "backward"  # a GPU's backward thread has no frame of the script
    return caller


def caller_at(frames: list[Frame]) -> Caller:
    """Who has called a collective, as far as its stack tells."""
    own = [frame for frame in frames if frame.user][-_MOST_FRAMES:]
    in_torch = [frame for frame in frames if "/torch/" in frame.file and not frame.user]
    library = [frame for frame in frames if frame not in in_torch][-1:]
    caller = Caller("", 0, own + [frame for frame in library if "-packages/" in frame.file])
    if any(frame.function == signs.RUN_BACKWARD for frame in in_torch):
        inside = itertools.takewhile(lambda frame: frame.function != signs.RUN_BACKWARD, frames)
        caller.frames, caller.by = [frame for frame in inside if frame.user][-_MOST_FRAMES:], "backward"
    elif any("pre_forward" in frame.function and part in frame.file for frame in in_torch for part in _WRAPPERS):
        caller.by = "forward"
    if frames and frames[0].function == "_bootstrap" and frames[0].file.endswith("threading.py"):
        caller.thread = "async_save" if any("distributed/checkpoint/" in frame.file for frame in frames) else "other"
    return caller
