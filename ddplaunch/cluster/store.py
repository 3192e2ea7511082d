"""The process that serves torch's TCPStore for one attempt on one node."""

import gc
import signal
import socket
from typing import Any, NoReturn

from ..reaper.services import become_service


def open_server(listener: socket.socket, **options: Any) -> Any:
    """Return a TCPStore that takes over a socket which is already listening."""
    from torch.distributed import TCPStore

    host, port = listener.getsockname()[:2]
    own_address = "127.0.0.1" if host in ("0.0.0.0", "::") else host
    options |= {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
    try:
        return TCPStore(own_address, port, **options)
    except NotImplementedError:  # torch 2.4's default server cannot take over a socket
        return TCPStore(own_address, port, use_libuv=False, **options)


def serve(listener_fd: int) -> NoReturn:
    become_service("ddp-store")
    gc.disable()  # collecting only slows torch's import, and no Python runs here after it
    _store = open_server(socket.socket(fileno=listener_fd))
    while True:
        signal.pause()
