"""Which sample a data loader failed on."""

import itertools
import re
import sys
import traceback
from dataclasses import asdict
from typing import Any

from ...origins import is_user_file
from ...protocol.codec import decode
from ...protocol.frames import Frame
from ...protocol.observations import BadData
from .. import stacks
from ..loaders import Loaders, is_subset, plain_indices, within
from ..torch_api import private

_FETCHER = "torch/utils/data/_utils/fetch.py"
_DEAD_WORKER = re.compile(r"DataLoader worker \(pid(?:\(s\))? (\d+)")
_CARRIED = "ddplaunch_bad_data"  # plain data, as an attribute of what a worker sends its rank


class LoaderFailures:
    """Finds the sample behind a data loader's exception. Only `worker_raised` runs in the loader's workers."""

    def __init__(self, loaders: Loaders) -> None:
        self._loaders = loaders
        self._at_shutdown: dict[int, BadData] = {}  # by the pids of the latest loader's workers

    def workers_end(self, iterator: Any) -> None:
        if not sys.is_finalizing() and (outstanding := self._outstanding(iterator)):
            self._at_shutdown = outstanding

    def _outstanding(self, iterator: Any) -> dict[int, BadData]:
        """Return the batches that each worker has yet to deliver. Even a finished batch may have died with it."""
        found: dict[int, BadData] = {}
        if (epoch := self._loaders.epochs.get(id(iterator))) is None:
            return found
        for number, indices in list(epoch.asked_for.items()):
            if (pid := private.worker_pid_for(iterator, number)) is not None:
                dataset = private.dataset_of(iterator)
                data = found.setdefault(pid, BadData("worker_died", [], _getitem_of(dataset)))
                data.indices += within(dataset, plain_indices(indices))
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
            iterators = [epoch.iterator() for epoch in list(self._loaders.epochs.values())]
            living = [self._outstanding(iterator) for iterator in iterators if iterator is not None]
            return next((owed[int(dead[1])] for owed in (*living, self._at_shutdown) if int(dead[1]) in owed), None)
        return _in_traceback(stack)


def _in_traceback(stack: stacks.LiveStack) -> BadData | None:
    fetching = list(itertools.dropwhile(lambda entry: not entry[0].f_code.co_filename.endswith(_FETCHER), stack))
    if not fetching:
        return None
    own = [entry for entry in fetching if is_user_file(entry[0].f_code.co_filename)]
    frames = stacks.describe(stacks.positions(own[-4:]))
    fetcher: Any = fetching[0][0].f_locals
    batch = within(fetcher["self"].dataset, plain_indices(fetcher.get("possibly_batched_index")))
    if not any(frame.f_code.co_name == "__getitem__" for frame, _ in fetching):
        return BadData("batch", batch, frames)
    # The index is read from torch's own variables, since the data set may have changed its argument.
    in_torch = itertools.takewhile(lambda entry: "torch/utils/data/" in entry[0].f_code.co_filename, fetching)
    for frame, _ in reversed(list(in_torch)):
        variables = frame.f_locals
        if sample := plain_indices(variables.get("idx")):
            owner = variables.get("self")  # the fetcher, or a Subset
            dataset = owner.dataset if owner is fetcher["self"] else owner
            return BadData("sample", within(dataset, sample), frames)
    return BadData("batch", batch, frames)


def _getitem_of(dataset: Any) -> list[Frame]:
    while is_subset(dataset):
        dataset = dataset.dataset
    code = getattr(getattr(type(dataset), "__getitem__", None), "__code__", None)
    if code is None or not is_user_file(code.co_filename):
        return []
    return stacks.frames_at([(code.co_filename, code.co_firstlineno, code.co_name)])
