"""The supervisor's end of the agent, most of whose messages are events as they stand."""

import os
import socket
from collections.abc import Callable

from ...core.events import AgentDied
from ...protocol.cluster import Announcement, Inquiry, Join, Placement, Replies
from ...protocol.codec import Message
from ...protocol.wire import Channel
from ...reaper.services import own_command
from ..loop import Loop
from ..ranks.keeper_client import Child, KeeperClient
from ..reporting.output import Output

Aside = Inquiry | Replies | Announcement


class AgentClient:
    """Starts the agent and exchanges messages with it. Only the loop's thread enters it."""

    def __init__(self, loop: Loop, keeper: KeeperClient, output: Output, on_aside: Callable[[Aside], None]) -> None:
        self._loop, self._output, self._on_aside = loop, output, on_aside
        ours, theirs = socket.socketpair()
        with theirs:
            command = own_command("ddplaunch.cluster.agent")
            self.child = keeper.spawn_service(command, dict(os.environ), theirs.fileno(), self._on_change)
        self._channel = Channel(ours)
        self._read = loop.listen(self._channel, self._hear, lambda: None)

    def _hear(self, message: Message) -> None:
        if isinstance(message, Placement):
            self._output.withheld.host = message.members[message.node_rank].host
        if isinstance(message, Aside):
            self._on_aside(message)
        else:
            self._loop.post(message)

    def _on_change(self, child: Child) -> None:
        """The agent's exit is the sign, not its closed socket: that also closes when the keeper dies."""
        if child.is_over:
            self._read()
            self._loop.post(AgentDied())

    def tell(self, message: Message) -> None:
        """Send to the agent, the only way to the store, with free text withheld. A `Join` of settings goes whole."""
        if self._channel.closed:
            return
        with self._output.shielded("telling the other nodes"):
            safe = message if isinstance(message, Join) else self._output.withheld.withhold(message)
            self._channel.send(safe, wait=False)
