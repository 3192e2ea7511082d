"""Training steps inside CUDA graphs. A captured pass does not run, and a replay passes none of our other hooks."""

import weakref
from dataclasses import dataclass
from typing import Any

from .cuda import plain_tensor

_SMALL_STORAGE = 4096  # bytes


@dataclass
class CapturedBackward:
    loss: Any  # where each replay leaves it, or None if it is not one plain number


@dataclass
class CapturedStep:
    optimizer: weakref.ref[Any]


Captured = CapturedBackward | CapturedStep


class Graphs:
    def __init__(self) -> None:
        self._captured: weakref.WeakKeyDictionary[Any, list[Captured]] = weakref.WeakKeyDictionary()
        self._open: list[Captured] = []

    def capture_begins(self) -> None:
        self._open = []

    def backward_captured(self, outputs: Any) -> None:
        loss = plain_tensor(outputs[0]) if len(outputs) == 1 else None
        # Holding the loss keeps the rest of the graph from reusing its memory. A view would hold far more.
        if loss is not None and loss.is_cuda and loss.numel() == 1 and loss.untyped_storage().size() <= _SMALL_STORAGE:
            self._open.append(CapturedBackward(loss.detach()))
        else:
            self._open.append(CapturedBackward(None))

    def step_captured(self, optimizer: Any) -> None:
        self._open.append(CapturedStep(weakref.ref(optimizer)))

    def capture_ends(self, graph: Any) -> None:
        self._captured[graph], self._open = self._open, []

    def reset(self, graph: Any) -> None:
        self._captured.pop(graph, None)

    def captured_in(self, graph: Any) -> list[Captured]:
        return self._captured.get(graph, [])
