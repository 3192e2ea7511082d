"""The gathering of a job that has only this node."""

import contextlib
import socket

from ...cluster import addresses
from ...job.spec import JobSpec
from ...protocol.cluster import Member, Placement


class LoneNode:
    """Places a one-node job, and keeps the store's socket across attempts. Only the loop's thread enters it."""

    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self.store_socket: socket.socket | None = None  # where this supervisor must serve the store

    def gather(self, member: Member) -> Placement:
        rendezvous = self._spec.rendezvous
        listener = self.store_socket or addresses.listen(rendezvous.host, rendezvous.port)
        port = listener.getsockname()[1]
        listener.setblocking(False)
        with contextlib.suppress(OSError):
            while True:  # callers from the last attempt must not reach the new store
                listener.accept()[0].close()
        listener.setblocking(True)
        if rendezvous.serve_store:
            self.store_socket = listener
        else:
            listener.close()
        return Placement([member], 0, rendezvous.host, port)
