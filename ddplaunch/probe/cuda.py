"""The probe's dealings with CUDA: reading a number without waiting for it, and staying clear of graph capture."""

import ctypes
import functools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from math import isfinite
from time import monotonic, sleep
from typing import Any

from .connection import Connection, per_step

_SLOTS = 256
# A signal handler can raise between booking a slot and copying to it. A slot that is this far overtaken stays empty.
_OVERTAKEN_BY = 16
_LOOK_WAIT = 5.0
_NOT_YET = 0x7FC0DEAD  # a NaN that no arithmetic produces

Receiver = Callable[[float], None]


def plain_tensor(value: Any) -> Any:
    """The tensor behind `value` that is safe to compute on without communication, or None."""
    torch = sys.modules.get("torch")
    value = getattr(value, "_local_tensor", value)
    if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return None
    return value if (value.is_cpu or value.is_cuda) and not torch._C._len_torch_dispatch_stack() else None


def outside_dispatch_modes() -> AbstractContextManager[object]:
    """A script's `TorchDispatchMode`, such as a counter of FLOPs, must neither see our operations nor change them."""
    torch = sys.modules.get("torch")
    if torch is None or not torch._C._len_torch_dispatch_stack():
        return nullcontext()
    modes_off: AbstractContextManager[object] = torch.utils._python_dispatch._disable_current_modes()
    return modes_off


class Mailbox:
    """Host memory that the device copies numbers into. Looking for them takes no CUDA call."""

    def __init__(self, host_tensor: Any) -> None:
        self._slots = host_tensor.unbind()
        # Never freed: that is a CUDA call, which would abort a forked loader worker.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(host_tensor))
        self._bits = (ctypes.c_uint32 * _SLOTS).from_address(host_tensor.data_ptr())
        self._numbers = (ctypes.c_float * _SLOTS).from_address(host_tensor.data_ptr())
        self._expected: deque[tuple[int, Receiver]] = deque()
        self._next = self._unchecked = 0  # slots
        self._lock = threading.RLock()

    def expect(self, receiver: Receiver) -> Any:
        """The slot to copy into, or None if the device is too far behind."""
        with self._lock:
            if len(self._expected) == _SLOTS:
                return None
            slot, self._next = self._next, (self._next + 1) % _SLOTS
            self._bits[slot] = _NOT_YET
            self._expected.append((slot, receiver))
        return self._slots[slot]

    @per_step
    def can_wait(self) -> bool:
        """Whether all that has arrived is finite, and there is room for more. Far quicker than `deliver`."""
        slot = self._unchecked
        while slot != self._next and isfinite(self._numbers[slot]):
            slot = (slot + 1) % _SLOTS
        self._unchecked = slot
        return (slot == self._next or self._bits[slot] == _NOT_YET) and len(self._expected) < _SLOTS // 2

    def _has_arrived(self, position: int) -> bool:
        return position < len(self._expected) and self._bits[self._expected[position][0]] != _NOT_YET

    def deliver(self) -> bool:
        """Hand over, in order, what has arrived. True if nothing is outstanding."""
        with self._lock:
            while self._expected and (self._has_arrived(0) or self._has_arrived(_OVERTAKEN_BY)):
                slot, receiver = self._expected.popleft()
                if self._bits[slot] != _NOT_YET:
                    receiver(self._numbers[slot])
                self._unchecked = (slot + 1) % _SLOTS
            return not self._expected


class Cuda:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.forget()

    def forget(self) -> None:
        self.mailbox: Mailbox | None = None
        self._capture_lock = threading.RLock()
        self.values_lock = threading.RLock()  # held by whoever receives numbers, or works on what they tell
        self.capturing = self.has_ever_captured = False

    def make_own_device_current(self, torch: Any) -> None:
        device = self._connection.settings.device
        if device is not None and not self._connection.is_child and hasattr(torch._C, "_cuda_setDevice"):
            # Queued, so that CUDA starts no sooner than the script starts it.
            torch.cuda._lazy_call(lambda: device < torch._C._cuda_getDeviceCount() and torch.cuda.set_device(device))

    def capture_begins(self) -> None:
        is_locked = self._capture_lock.acquire(timeout=_LOOK_WAIT)  # until a look at the recorder is over
        self.capturing = self.has_ever_captured = True
        if is_locked:
            self._capture_lock.release()

    def capture_begun(self, *_: Any, **__: Any) -> None:
        """Or it has raised."""
        cuda = sys.modules["torch"].cuda
        self.capturing = cuda.is_initialized() and cuda.is_current_stream_capturing()

    def capture_ended(self, *_: Any) -> None:
        self.capturing = False

    def is_capturing_here(self) -> bool:
        """Whether what this thread queues now goes into a graph. Other threads may go on as usual meanwhile."""
        return self.capturing and sys.modules["torch"].cuda.is_current_stream_capturing()

    @contextmanager
    def no_capture(self) -> Iterator[bool]:
        """Yields whether CUDA may be called, and holds off a capture that is about to begin."""
        with self._capture_lock:
            yield not self.capturing

    def read(self, value: Any, receiver: Callable[..., None], *first: object) -> bool:
        """Give a tensor's number to `receiver`, after `first`: now from the CPU, later from a GPU.

        False if it is not one plain number.
        """
        tensor = plain_tensor(value)
        if tensor is None or tensor.numel() != 1 or tensor.is_complex():
            return False
        if tensor.is_cpu:
            receiver(*first, tensor.item() if tensor.ndim else tensor.tolist())  # tolist skips the dispatcher
        elif tensor.get_device() == sys.modules["torch"]._C._cuda_getDevice():
            self._post(tensor, functools.partial(receiver, *first))
        else:
            with sys.modules["torch"].cuda.device(tensor.device):
                self._post(tensor, functools.partial(receiver, *first))
        return True

    def read_all(self, tensors: list[Any], receiver: Callable[[list[float]], None]) -> None:
        """As `read`, once all of them have arrived."""
        numbers: dict[int, float] = {}

        def arrived(position: int, number: float) -> None:
            numbers[position] = number
            if len(numbers) == len(tensors):
                receiver([numbers[position] for position in sorted(numbers)])

        for position, tensor in enumerate(tensors):
            self.read(tensor, arrived, position)

    def _post(self, tensor: Any, receiver: Receiver) -> None:
        """With its device current."""
        torch = sys.modules["torch"]
        if self.capturing or torch.cuda.is_current_stream_capturing():
            return
        if self.mailbox is None:
            with torch.inference_mode(False):
                self.mailbox = Mailbox(torch.empty(_SLOTS, dtype=torch.float32, device="cpu", pin_memory=True))
        self.deliver()
        if (slot := self.mailbox.expect(receiver)) is not None:
            number = tensor.detach()
            if number.ndim or number.dtype is not torch.float32:  # even a call that does nothing costs its dispatch
                number = number.reshape(()).float()
            slot.copy_(number, non_blocking=True)

    def post_if_usual(self, number: Any, receiver: Receiver) -> bool:
        """The short way of `read`, for a float32 scalar on the current GPU. The probe's thread delivers it."""
        torch, mailbox = sys.modules["torch"], self.mailbox
        if not (mailbox and mailbox.can_wait()) or number.ndim or number.dtype is not torch.float32:
            return False
        if number.get_device() != torch._C._cuda_getDevice() or torch._C._len_torch_dispatch_stack():
            return False
        if self.capturing or torch._C._cuda_isCurrentStreamCapturing() or (slot := mailbox.expect(receiver)) is None:
            return False
        slot.copy_(number.detach(), non_blocking=True)
        return True

    def deliver(self) -> bool:
        """Hand over what has arrived, unless another thread is at it. True if nothing is outstanding."""
        if self.mailbox is None:
            return True
        if not self.values_lock.acquire(blocking=False):
            return False
        try:
            return self.mailbox.deliver()
        finally:
            self.values_lock.release()

    def drain(self, limit: float) -> bool:
        """Wait for what is outstanding, but not for a GPU that is stuck. True if all has arrived."""
        deadline = monotonic() + limit
        while not self.deliver():
            if monotonic() >= deadline:
                return False
            sleep(0.002)
        return True
