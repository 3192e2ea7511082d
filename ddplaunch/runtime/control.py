"""The run's Unix socket. Probes call in on it, and so do `ps`, `top`, `stacks` and `stop`."""

import contextlib
import os
import socket
from collections.abc import Callable

from ..protocol.wire import Channel, Message, close_all
from ..reaper import linux
from .crew import Crew
from .node import Node
from .probe_link import ProbeLink
from .rank import Rank


class Control:
    def __init__(self, node: Node, answer: Callable[[Channel, str], None]) -> None:
        self._node, self._answer = node, answer
        self.crew: Crew | None = None
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(node.socket_path)
        os.chmod(node.socket_path, 0o600)
        self._listener.listen(4096)
        self._listener.setblocking(False)
        node.loop.watch(self._listener.fileno(), self.accept)

    def accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._serve(self._listener.accept()[0])

    def _serve(self, connection: socket.socket) -> None:
        pid, uid = linux.peer(connection) or (0, os.geteuid())
        if uid != os.geteuid():
            connection.close()
            return
        channel, crew = Channel(connection), self.crew
        speaker: list[tuple[Rank, ProbeLink]] = []

        def on_message(message: Message) -> None:
            with self._node.shielded("reading a message"):
                handle(message)

        def handle(message: Message) -> None:
            if crew and speaker:
                crew.hear(*speaker[0], message)
            elif crew and message.get("event") == "hello":
                probe = ProbeLink(channel, message, pid or message["pid"], read)
                if rank := crew.welcome(probe, message):
                    speaker.append((rank, probe))
            else:
                close_all(message["fds"])
                self._answer(channel, str(message.get("ask")))

        read = self._node.loop.listen(
            channel, on_message, lambda: crew.probe_left(speaker[0][0]) if crew and speaker else None
        )
        read()
