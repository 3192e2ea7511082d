"""Which indices a data loader's batches have, and which sample it failed on."""

import functools
import itertools
import re
import sys
import traceback
import weakref
from collections import deque
from dataclasses import asdict, dataclass
from typing import Any

from ..origins import is_user_file
from ..protocol.codec import decode
from ..protocol.frames import Frame
from ..protocol.observations import BadData
from . import stacks
from .connection import per_step

_MOST_INDICES = 1024
_FETCHER = "torch/utils/data/_utils/fetch.py"
_DEAD_WORKER = re.compile(r"DataLoader worker \(pid(?:\(s\))? (\d+)")
_CARRIED = "ddplaunch_bad_data"  # plain data, as an attribute of what a worker sends its rank


@dataclass(slots=True, eq=False)
class Reading:
    """One pass of an iterator over a loader. It keeps neither alive."""

    iterator: "weakref.ref[Any]"
    dataset: "weakref.ref[Any] | None"
    is_in_order: bool  # a batch's rows are its indices
    workers: int
    given: deque[tuple[int, Any]]  # to the workers: the latest batches' numbers and indices
    latest: Any = None  # without workers
    drawn: int = 0  # indices
    batches: int = 0  # that were delivered for training

    @per_step
    def indices_drawn(self, indices: Any, iterator: Any) -> None:
        self.drawn += len(indices) if type(indices) is list else 1
        if self.workers:
            self.given.append((iterator._send_idx, indices))
        else:
            self.latest = indices

    @per_step
    def indices_delivered(self, iterator: Any) -> Any:
        """Of the batch that it has just returned. None if unknown."""
        if not self.workers:
            return self.latest
        position = iterator._rcvd_idx - 1 - self.given[0][0] if self.given else -1
        is_known = 0 <= position < len(self.given) and getattr(iterator, "_in_order", True)
        return self.given[position][1] if is_known else None


class Loaders:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._readings: dict[int, Reading] = {}  # by the id of a living iterator
        self._at_shutdown: dict[int, BadData] = {}  # by the pids of the latest loader's workers

    def indices_drawn(self, indices: Any, iterator: Any) -> Reading:
        is_first = not (iterator._send_idx if iterator._num_workers else iterator._num_yielded)  # workers may persist
        reading = self._begin(iterator) if is_first else self.reading_of(iterator)
        reading.indices_drawn(indices, iterator)
        return reading

    def reading_of(self, iterator: Any) -> Reading:
        return self._readings.get(id(iterator)) or self._begin(iterator)

    def _begin(self, iterator: Any) -> Reading:
        data, readings, key = sys.modules["torch.utils.data"], self._readings, id(iterator)
        workers = iterator._num_workers
        readings[key] = Reading(
            weakref.ref(iterator, functools.partial(readings.pop, key)),
            weakref.ref(iterator._dataset) if isinstance(iterator._dataset, data.Dataset) else None,
            iterator._collate_fn is data.default_collate,
            workers,
            deque(maxlen=2 * workers * iterator._prefetch_factor if workers else 0),
        )
        return readings[key]

    def workers_end(self, iterator: Any) -> None:
        if outstanding := self._outstanding(iterator):
            self._at_shutdown = outstanding

    def _outstanding(self, iterator: Any) -> dict[int, BadData]:
        """The batches that each worker has yet to deliver. Even a finished one may have died with it."""
        found: dict[int, BadData] = {}
        reading = self._readings.get(id(iterator))
        for number, indices in list(reading.given) if reading else ():
            if len(task := iterator._task_info.get(number, ())) == 1:
                pid = iterator._workers[task[0]].pid
                data = found.setdefault(pid, BadData("worker_died", [], _getitem_of(iterator._dataset)))
                data.indices += within(iterator._dataset, plain_indices(indices))
        return found

    def worker_raised(self, _: None, wrapper: Any, exc_info: Any = None, *__: Any, **___: Any) -> None:
        error = (exc_info or sys.exc_info())[1]
        if error and (data := _in_traceback(list(traceback.walk_tb(error.__traceback__)))):
            setattr(wrapper, _CARRIED, asdict(data))

    def behind(self, error: BaseException) -> BadData | None:
        stack = list(traceback.walk_tb(error.__traceback__))
        if stack and stack[-1][0].f_code.co_name == "reraise":
            carried = getattr(stack[-1][0].f_locals.get("self"), _CARRIED, None)
            return decode(BadData, carried) if carried else None
        if type(error) is RuntimeError and (dead := _DEAD_WORKER.match(str(error))):
            iterators = [reading.iterator() for reading in list(self._readings.values())]
            living = [self._outstanding(iterator) for iterator in iterators if iterator is not None]
            return next((each[int(dead[1])] for each in (*living, self._at_shutdown) if int(dead[1]) in each), None)
        return _in_traceback(stack)


def _in_traceback(stack: stacks.LiveStack) -> BadData | None:
    fetching = list(itertools.dropwhile(lambda entry: not entry[0].f_code.co_filename.endswith(_FETCHER), stack))
    if not fetching:
        return None
    own = [entry for entry in fetching if is_user_file(entry[0].f_code.co_filename)]
    frames = stacks.describe(stacks.positions(own[-4:]))
    is_reading = any(frame.f_code.co_name == "__getitem__" for frame, _ in fetching)
    fetcher: Any = fetching[0][0].f_locals
    batch = within(fetcher["self"].dataset, plain_indices(fetcher.get("possibly_batched_index")))
    # From torch's own variables, since the data set may have changed its argument.
    in_torch = itertools.takewhile(lambda entry: "torch/utils/data/" in entry[0].f_code.co_filename, fetching)
    for frame, _ in reversed(list(in_torch)) if is_reading else ():
        variables = frame.f_locals
        if sample := plain_indices(variables.get("idx")):
            owner = variables.get("self")  # the fetcher, or a Subset
            dataset = owner.dataset if owner is fetcher["self"] else owner
            return BadData("sample", within(dataset, sample), frames)
    return BadData("batch", batch, frames)


def is_subset(dataset: Any) -> bool:
    """torch's own, with indices that can be read without waiting for a GPU."""
    if type(dataset) is not sys.modules["torch.utils.data"].Subset:
        return False
    return type(dataset.indices).__name__ in ("list", "tuple", "range", "ndarray") or getattr(
        dataset.indices, "is_cpu", False
    )


def within(dataset: Any, indices: list[int]) -> list[int]:
    """The indices in the data set that a Subset, as from `random_split`, was taken from."""
    while is_subset(dataset):
        dataset, indices = dataset.dataset, [int(dataset.indices[index]) for index in indices]
    return indices


def plain_indices(indices: Any) -> list[int]:
    """Keys of other kinds are the user's data, and an iterable data set has none."""
    batch = indices[:_MOST_INDICES] if type(indices) is list else [indices]
    return [int(index) for index in batch if type(index) is int or type(index).__name__ in ("int32", "int64")]


def _getitem_of(dataset: Any) -> list[Frame]:
    while is_subset(dataset):
        dataset = dataset.dataset
    code = getattr(getattr(type(dataset), "__getitem__", None), "__code__", None)
    is_own = code and is_user_file(code.co_filename)
    return stacks.frames_at([(code.co_filename, code.co_firstlineno, code.co_name)]) if code and is_own else []
