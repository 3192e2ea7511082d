"""The process that serves torch's TCPStore for one attempt on one node."""

import gc
import signal
import socket
from typing import NoReturn

from . import linux


def become_service(name: str) -> None:
    """A scheduler signals every process of a job, and ranks that save on the way out still need this one."""
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, signal.SIG_IGN)
    linux.set_name(name)


def serve(listener_fd: int) -> NoReturn:
    become_service("ddp-store")
    listener = socket.socket(fileno=listener_fd)
    host, port = listener.getsockname()[:2]

    gc.disable()  # it only slows the import, and nothing else in this process is Python
    from torch.distributed import TCPStore

    own_address = {"0.0.0.0": "127.0.0.1", "::": "127.0.0.1"}.get(host, host)
    _store = TCPStore(own_address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    while True:
        signal.pause()
