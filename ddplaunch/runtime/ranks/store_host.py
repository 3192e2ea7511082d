"""Keeps a process behind the store's socket for one attempt, where this node's supervisor must serve it."""

import socket
from collections.abc import Callable

from ..loop import Loop
from .keeper_client import Child
from .starter import Starter

_MOST_DEATHS = 3


class StoreHost:
    """Starts the store's process on demand, and again if it dies. Only the loop's thread enters it."""

    def __init__(
        self, loop: Loop, starter: Starter, listener: socket.socket | None, on_death: Callable[[Child], None]
    ) -> None:
        self._loop, self._starter, self._listener, self._on_death = loop, starter, listener, on_death
        self._process: Child | None = None
        self._deaths = 0

    @property
    def is_serving(self) -> bool:
        return self._listener is not None

    @property
    def keeps_dying(self) -> bool:
        return self._deaths >= _MOST_DEATHS

    def start_when_called(self) -> None:
        """A job that never uses torch.distributed should not pay for an import of torch."""
        if self._listener and not self.keeps_dying:
            self._loop.watch(self._listener.fileno(), self.start)

    def start(self) -> None:
        if self._listener and not self._process and not self.keeps_dying:
            self._loop.unwatch(self._listener.fileno())
            self._process = self._starter.start_store(self._listener, self._on_change, is_retry=self._deaths > 0)

    def retire(self) -> None:
        """Start no more. One that runs stays until the sweep, for ranks that save on their way out."""
        if self._listener:
            self._loop.unwatch(self._listener.fileno())
        self._listener = None

    def _on_change(self, process: Child) -> None:
        if process.is_over and self._listener:
            self._process, self._deaths = None, self._deaths + 1
            self._on_death(process)
            self.start_when_called()
