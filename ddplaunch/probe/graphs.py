"""Training steps inside CUDA graphs. A captured pass does not run, and a replay passes none of our other hooks."""

import weakref
from dataclasses import dataclass
from typing import Any

from ..protocol.probe import ReplayedStep
from .connection import Connection
from .tensors import measures
from .tensors.gate import readable

_SMALL_STORAGE = 4096  # bytes


@dataclass
class CapturedBackward:
    outputs: tuple[Any, ...]  # the loss, where each replay leaves it; nothing if it is not one plain number


@dataclass
class CapturedStep:
    optimizer: weakref.ref[Any]


Captured = CapturedBackward | CapturedStep


class Graphs:
    """The backward passes and optimizer steps in each CUDA graph. The threads that capture and replay enter it."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._has_told = connection, False
        self._captured: weakref.WeakKeyDictionary[Any, list[Captured]] = weakref.WeakKeyDictionary()
        self._open: list[Captured] = []

    def capture_begins(self) -> None:
        self._open = []

    def backward_captured(self, outputs: Any) -> None:
        loss = readable(outputs)[0] if len(outputs) == 1 else None
        # Holding the loss keeps the rest of the graph from reusing its memory. A view would hold far more.
        if loss is not None and loss.is_cuda and loss.numel() == 1 and loss.untyped_storage().size() <= _SMALL_STORAGE:
            self._open.append(CapturedBackward((measures.alias(loss),)))
        else:
            self._open.append(CapturedBackward(()))

    def step_captured(self, optimizer: Any) -> None:
        self._open.append(CapturedStep(weakref.ref(optimizer)))

    def capture_ends(self, graph: Any) -> None:
        self._captured[graph], self._open = self._open, []

    def reset(self, graph: Any) -> None:
        self._captured.pop(graph, None)

    def replayed(self, graph: Any) -> list[Captured]:
        """Return the backward passes and optimizer steps that a replay of this graph has run."""
        captured = self._captured.get(graph, [])
        for event in captured:
            if isinstance(event, CapturedBackward) and not self._has_told:
                self._has_told = True
                self._connection.send(ReplayedStep(reads_loss=bool(event.outputs)))
        return captured
