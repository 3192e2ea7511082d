"""The supervisor's end of the agent, most of whose messages are events as they stand."""

import os
import socket
from collections.abc import Callable

from ..core.events import AgentDied
from ..protocol.cluster import Announcement, Inquiry, Replies
from ..protocol.codec import Message
from ..protocol.wire import Channel
from ..reaper.services import own_command
from .keeper_client import Child, KeeperClient
from .loop import Loop

Aside = Inquiry | Replies | Announcement


class AgentClient:
    def __init__(self, loop: Loop, keeper: KeeperClient, on_aside: Callable[[Aside], None]) -> None:
        self._loop, self._on_aside = loop, on_aside
        ours, theirs = socket.socketpair()
        with theirs:
            command = own_command("ddplaunch.cluster.agent")
            self.child = keeper.spawn_service(command, dict(os.environ), theirs.fileno(), self._on_change)
        self._channel = Channel(ours)
        self._read = loop.listen(self._channel, self._hear, lambda: None)

    def _hear(self, message: Message) -> None:
        self._on_aside(message) if isinstance(message, Aside) else self._loop.post(message)

    def _on_change(self, child: Child) -> None:
        """Its socket closes too when it dies with the keeper, and then the keeper is the cause."""
        if child.is_over:
            self._read()
            self._loop.post(AgentDied())

    def tell(self, message: Message) -> None:
        if not self._channel.closed:
            self._channel.send(message, wait=False)
