"""The one gate for operations on tensors. It checks the tensor's type, the thread and graph capture.

Operations run with the script's modes off, so that a counter of FLOPs or a fake mode neither sees nor changes them.
"""

import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from threading import get_ident
from time import monotonic, sleep
from typing import Any

from ..shield import Callback, Shield
from ..torch_api import private
from . import measures
from .mailbox import Mailbox, Receiver

_LOOK_WAIT, LOCK_WAIT = 5.0, 1.0

Measure = Callable[[Any], Any]


def readable(values: Iterable[Any]) -> list[Any]:
    """For each value, the ordinary dense tensor that holds its numbers on this rank, or None."""
    torch, found = sys.modules["torch"], []
    is_eager = not (private.is_in_func_transform() or private.jit_tracing_state())
    with private.no_function_modes():
        for value in values:
            tensor = getattr(value, private.LOCAL_SHARD, value) if issubclass(type(value), torch.Tensor) else None
            is_readable = (
                is_eager
                and tensor is not None
                and type(tensor) in (torch.Tensor, torch.nn.Parameter)
                and (tensor.is_cpu or tensor.is_cuda)
                and tensor.layout is torch.strided
                and not (tensor.is_nested or tensor.is_quantized or tensor.is_complex())
                and not private.is_func_wrapped(tensor)
                and tensor.numel()
                and tensor.untyped_storage().size()  # FSDP frees the storage of tensors that keep their shape
            )
            found.append(tensor if is_readable else None)
    return found


def readable_one(value: Any) -> Any:
    return readable([value])[0] if "torch" in type(value).__module__ else None


def float_tensor(value: Any) -> Any:
    """The readable tensor behind the value, if its type can hold NaN and be computed with."""
    tensor = readable_one(value)
    return tensor if tensor is not None and measures.holds_floats(tensor) else None


def is_stream_capturing() -> bool:
    """Whether what this thread queues now goes into a CUDA graph. Other threads may go on as usual meanwhile."""
    return bool(sys.modules["torch"].cuda.is_current_stream_capturing())


class Gate:
    """Reads tensors for the probe. Any thread may call it, but GPU tensors are read only on one where `is_open`."""

    def __init__(self, shield: Shield) -> None:
        self._shield = shield
        self.training_thread = self._main_thread = threading.main_thread().ident
        self.is_capturing = False
        self.mailboxes: dict[Any, Mailbox] = {}  # by device
        self.lock = threading.RLock()  # held by whoever receives numbers, or works on what they tell
        self._capture_lock = threading.RLock()

    # ---- Threads and CUDA graphs

    @property
    def is_open(self) -> bool:
        """Whether this thread may use a GPU now, or touch the weights. Another would race with the training."""
        return get_ident() in (self.training_thread, self._main_thread) and not self.is_capturing

    def _admits(self, tensor: Any) -> bool:
        return tensor is not None and (tensor.is_cpu or (self.is_open and not is_stream_capturing()))

    def capture_begins(self) -> None:
        is_locked = self._capture_lock.acquire(timeout=_LOOK_WAIT)  # wait until a reading of the recorder is over
        self.is_capturing = True
        if is_locked:
            self._capture_lock.release()

    def capture_begun(self, *_: Any, **__: Any) -> None:
        """Runs after `capture_begin`, even if that raised, so ask CUDA whether a capture is active."""
        self.is_capturing = sys.modules["torch"].cuda.is_initialized() and is_stream_capturing()

    def capture_ended(self, *_: Any) -> None:
        self.is_capturing = False

    @contextlib.contextmanager
    def no_capture(self) -> Iterator[bool]:
        """Yields whether CUDA may be called, and holds off a capture that is about to begin."""
        with self._capture_lock:
            yield not self.is_capturing

    # ---- Without waiting: the receiver is called at once for the CPU, and later, on any thread, for a GPU

    def read(self, tensors: list[Any], receiver: Callback, *first: object) -> None:
        """Give the numbers of a few small readable tensors, all on one device, to `receiver`, after `first`."""
        with private.no_function_modes(), private.no_dispatch_modes():
            if not tensors[0].is_cpu:
                if self._admits(tensors[0]):
                    self.deliver()
                    self._post(tensors[0].device, tensors, partial(self._shield.safely, receiver, *first))
                return
            numbers: list[float] = []
            for tensor in tensors:
                numbers += tensor.detach().flatten().tolist() if tensor.ndim else [tensor.tolist()]
        receiver(*first, numbers)

    def measure(self, measure: Measure, values: Iterable[Any], receiver: Callback, *first: object) -> None:
        """`measure` is given the list of admitted tensors on the first one's device, and returns a list to read."""
        with private.no_function_modes(), private.no_dispatch_modes():
            tensors = [tensor.detach() for tensor in readable(values) if self._admits(tensor)]
            results = measure([tensor for tensor in tensors if tensor.device == tensors[0].device]) if tensors else []
        if results:
            self.read(results, receiver, *first)

    def mark(self, device: Any, receiver: Receiver) -> None:
        """Tell the receiver when the GPU has done all that is queued now. autograd's threads may call this too."""
        if not (self.is_capturing or private.is_in_func_transform() or is_stream_capturing()):
            with private.no_function_modes(), private.no_dispatch_modes():
                self._post(device, [], receiver)

    def _post(self, device: Any, tensors: list[Any], receiver: Receiver) -> None:
        if not self.lock.acquire(timeout=LOCK_WAIT):
            return
        try:
            if device not in self.mailboxes:
                self.mailboxes[device] = Mailbox(device)
            self.mailboxes[device].post(tensors, receiver)
        finally:
            self.lock.release()

    def deliver(self) -> bool:
        """Hand over what has arrived, unless another thread is at it. True if nothing is outstanding."""
        if not self.lock.acquire(blocking=False):
            return not self.mailboxes
        try:
            return all([mailbox.deliver() for mailbox in list(self.mailboxes.values())])
        finally:
            self.lock.release()

    # ---- With waiting: after a NaN, in a save, or at the end

    def drain(self, limit: float) -> bool:
        """Wait for what is outstanding, but not for a GPU that is stuck. True if all has arrived."""
        deadline = monotonic() + limit
        while not self.deliver():
            if monotonic() >= deadline:
                return False
            sleep(0.001)
        return True

    def start_each(self, measure: Measure, values: Iterable[Any]) -> list[Any]:
        """Queue a measure of one number for each tensor of floats. The results are only for `wait_for`."""
        with private.no_function_modes(), private.no_dispatch_modes():
            return [
                measure(tensor.detach()) if self._admits(tensor) and measures.holds_floats(tensor) else None
                for tensor in readable(values)
            ]

    def wait_for(self, started: list[Any]) -> list[float | None]:
        """Read the results of `start_each`, with one wait for each device. None means there was nothing to measure."""
        numbers: dict[int, float] = {}
        by_device: dict[Any, list[Any]] = {}
        with private.no_function_modes(), private.no_dispatch_modes():
            for result in filter(self._admits, started):
                by_device.setdefault(result.device, []).append(result)
            for same in by_device.values():
                stacked = sys.modules["torch"].stack([result.float() for result in same])
                numbers.update(zip(map(id, same), stacked.tolist(), strict=True))
        return [numbers.get(id(result)) for result in started]

    def measure_each(self, measure: Measure, values: Iterable[Any]) -> list[float | None]:
        return self.wait_for(self.start_each(measure, values))

    def are_finite(self, values: list[Any]) -> list[bool | None]:
        """For each value, whether all its numbers are finite; None if it has no floats that can be read."""
        totals = self.measure_each(measures.rough_total, values)
        answers = [None if total is None else math.isfinite(total) for total in totals]
        doubtful = [at for at, answer in enumerate(answers) if answer is False]
        flags = self.measure_each(measures.is_not_finite, [values[at] for at in doubtful])
        for at, flag in zip(doubtful, flags, strict=True):
            answers[at] = not flag
        return answers

    def has_non_finite(self, values: list[Any]) -> bool:
        return False in self.are_finite(values)
