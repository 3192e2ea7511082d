"""Brings numbers from a GPU to the host without waiting for the GPU.

The host fills a row of pinned memory with a marker, and queues a copy into it. The numbers have arrived once the marker
is gone, so looking for them takes no CUDA call.
"""

import ctypes
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

ROWS, WIDTH = 256, 64
# A signal handler can raise between booking a row and copying to it. Once the row this many places later has
# arrived, an empty row is given up.
_OVERTAKEN_BY = 16
_NOT_YET = 0x7FC0DEAD  # a NaN that no arithmetic produces

Receiver = Callable[[list[float]], None]


class Inbox:
    """Rows of host memory, which are handed to their receivers in order as a device fills them.

    Any thread may enter, but only while it holds the gate's lock.
    """

    def __init__(self, host_tensor: Any) -> None:
        self._rows = host_tensor.unbind()
        self._bits = (ctypes.c_uint32 * WIDTH * ROWS).from_address(host_tensor.data_ptr())
        self._numbers = (ctypes.c_float * WIDTH * ROWS).from_address(host_tensor.data_ptr())
        self._expected: deque[tuple[int, int, Receiver]] = deque()  # (row, count of numbers, receiver), oldest first
        self._next = 0

    def expect(self, count: int, receiver: Receiver) -> int | None:
        """Book a row for `count` numbers, and return it. Return None if all rows are still waiting for the device."""
        if len(self._expected) == ROWS:
            return None
        row = self._next
        self._next = (row + 1) % ROWS
        self._bits[row][:count] = [_NOT_YET] * count
        self._expected.append((row, count, receiver))
        return row

    def _has_arrived(self, position: int) -> bool:
        if position >= len(self._expected):
            return False
        row, count, _ = self._expected[position]
        return _NOT_YET not in self._bits[row][:count]

    def deliver(self) -> bool:
        """Hand over what has arrived. True if nothing is outstanding."""
        while (has_arrived := self._has_arrived(0)) or self._has_arrived(_OVERTAKEN_BY):
            row, count, receiver = self._expected.popleft()
            if has_arrived:
                receiver(self._numbers[row][:count])
        return not self._expected


class Mailbox(Inbox):
    """The inbox of one GPU. The script's stream copies only within the device, and a stream of ours to the host.

    A GPU makes one copy to the host at a time. On the script's stream, our few bytes could wait behind a large copy,
    such as a checkpoint that is being staged, and hold up all computing meanwhile.
    """

    def __init__(self, device: Any) -> None:
        torch = sys.modules["torch"]
        with torch.inference_mode(False):
            host = torch.zeros(ROWS, WIDTH, dtype=torch.float32, device="cpu", pin_memory=True)
            if not host.is_pinned():
                raise RuntimeError("no pinned memory")
            # A copy fills the staging rows: a kernel's first launch waits for all other work, a pending receive too.
            staging = torch.zeros(ROWS, WIDTH, dtype=torch.float32, device="cpu").to(device, non_blocking=True)
        for tensor in (host, staging):  # freeing one is a CUDA call, which would abort a forked loader worker
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(tensor))
        super().__init__(host)
        self._device, self._staging = device, staging.unbind()
        self._stream, self._staged = torch.cuda.Stream(device), torch.cuda.Event()

    def post(self, tensors: list[Any], receiver: Receiver) -> None:
        """Queue a copy of the tensors' numbers. Without tensors, the receiver hears that the GPU has got this far."""
        count = sum(tensor.numel() for tensor in tensors) or 1
        row, start, cuda = self.expect(count, receiver), 0, sys.modules["torch"].cuda
        if row is None:
            return
        for tensor in tensors:
            self._staging[row][start : start + tensor.numel()].copy_(tensor.detach().reshape(-1))
            start += tensor.numel()
        # Setting a stream makes its device current. `with cuda.stream()` would look the device up thrice, and slowly.
        with cuda.device(self._device.index):
            scripts_stream = cuda.current_stream(self._device.index)
            self._staged.record(scripts_stream)
            self._stream.wait_event(self._staged)
            try:
                cuda.set_stream(self._stream)
                self._rows[row][:count].copy_(self._staging[row][:count], non_blocking=True)
            finally:
                cuda.set_stream(scripts_stream)
