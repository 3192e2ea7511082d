"""Tells what a GPU is doing without asking it. Its stream copies a number to the host at the ends of passes.

The host runs ahead, so where the host is says little. The first mark that has not arrived says where the GPU is.
"""

import ctypes
import sys
from collections import deque
from typing import Any, Literal

from ..protocol.time_split import Use

_SLOTS = 128

Work = Use | Literal["unmarked"]  # the latter: steps that have no marks


class DeviceMarks:
    def __init__(self, device: Any) -> None:
        torch = sys.modules["torch"]
        with torch.inference_mode(False):
            host = torch.zeros(_SLOTS, dtype=torch.int32, device="cpu", pin_memory=True)
            # A copy, since CUDA's first launch of a kernel waits for all other work, a pending receive included.
            self._source = torch.zeros((), dtype=torch.int32, device="cpu").to(device, non_blocking=True)
        for tensor in (host, self._source):  # never freed: that is a CUDA call, which would abort a forked worker
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(tensor))
        self._slots, self._is_pending = host.unbind(), (ctypes.c_int32 * _SLOTS).from_address(host.data_ptr())
        self._placed: deque[tuple[int, Work]] = deque(maxlen=_SLOTS)
        self._next = 0
        self.follows_unmarked_steps = False

    def place(self, work_before_it: Use) -> None:
        torch, slot = sys.modules["torch"], self._next
        is_watched = torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()
        if not (is_watched or self._is_pending[slot] or torch.cuda.is_current_stream_capturing()):
            self._next, self._is_pending[slot] = (slot + 1) % _SLOTS, 1
            self._slots[slot].copy_(self._source, non_blocking=True)
            self._placed.append((slot, "unmarked" if self.follows_unmarked_steps else work_before_it))
            self.follows_unmarked_steps = False

    def work_under_way(self) -> Work | None:
        """None if the GPU has passed them all. From any thread."""
        return next((use for slot, use in list(self._placed) if self._is_pending[slot]), None)
