"""Keeps a process behind the store's socket for one attempt, where this node's supervisor must serve it."""

import socket
from collections.abc import Callable

from .keeper_link import Child
from .node import Node

_MOST_DEATHS = 3


class StoreHost:
    def __init__(self, node: Node, listener: socket.socket | None, is_in_use: Callable[[], bool]) -> None:
        self._node, self._listener, self._is_in_use = node, listener, is_in_use
        self._process: Child | None = None
        self._deaths = 0

    @property
    def is_serving(self) -> bool:
        return self._listener is not None

    @property
    def failure(self) -> str:
        text = "the process that serves torch's store keeps dying; does `import torch` work?"
        return text if self._deaths >= _MOST_DEATHS else ""

    def start_when_called(self) -> None:
        """A job that never uses torch.distributed should not pay for an import of torch."""
        if self._listener:
            self._node.loop.watch(self._listener.fileno(), self.start)

    def start(self) -> None:
        if self._listener and not self._process and not self.failure:
            self._node.loop.unwatch(self._listener.fileno())
            self._process = self._node.starter.start_store(self._listener, self._on_change, is_retry=self._deaths > 0)

    def retire(self) -> None:
        """Start no more. One that runs stays until the sweep, for ranks that save on their way out."""
        if self._listener:
            self._node.loop.unwatch(self._listener.fileno())
        self._listener = None

    def _on_change(self, process: Child) -> None:
        if not (process.is_over and self._listener):
            return
        self._process, self._deaths = None, self._deaths + 1
        if self.failure:
            return
        if process.exit_code is not None and self._is_in_use():
            self._node.warn("store", "the process that serves torch's store died; ranks that still need it will fail")
        self.start_when_called()
