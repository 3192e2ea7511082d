"""Listening sockets for torch's store, and the addresses that others reach us by."""

import contextlib
import errno
import ipaddress
import os
import socket

from .. import network
from ..errors import LaunchError

_BACKLOG = 4096


class PortBusy(LaunchError):
    pass


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _is_ipv4(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).version == 4
    except ValueError:
        return False


def listen(host: str, port: int, *, everywhere: bool = False) -> socket.socket:
    """Listen on loopback alone if `host` is loopback, and else everywhere: a name may lead to any interface."""
    try:
        if is_loopback(host) and not everywhere:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            return socket.create_server((host.replace("localhost", "127.0.0.1"), port), family=family, backlog=_BACKLOG)
        # torch's store looks up each caller's name, and stalls on IPv4 addresses in IPv6 form: /etc/hosts has none.
        if socket.has_dualstack_ipv6() and not _is_ipv4(host):
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=_BACKLOG)
        return socket.create_server(("", port), backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PortBusy(
                f"port {port} is in use{_holder(port)}; choose another, or on one node leave it out"
            ) from None
        raise LaunchError(f"cannot listen on {with_port(host, port)}: {error.strerror}") from None


def _holder(port: int) -> str:
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        for connection in psutil.net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN and connection.laddr[1:] == (port,) and connection.pid:
                return f" by pid {connection.pid} ({psutil.Process(connection.pid).name()})"
    return ""


def is_listening_on(port: int) -> bool:
    """True if this very process listens there. It reads its descriptors, since gVisor has no table of sockets."""
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            candidate = socket.socket(fileno=fd)
            try:
                is_listener = candidate.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if is_listener and candidate.getsockname()[1:2] == (port,):
                    return True
            finally:
                candidate.detach()
    return False


def is_own(address: str) -> bool:
    return is_loopback(address) or any(address == ours for _, ours in network.interfaces())


def address_towards(host: str) -> str:
    """Return our address on the route to `host`, or `host` itself if that is this machine. Nothing is sent."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            ours: str = probe.getsockname()[0]
    except OSError:
        return socket.getfqdn()
    return host if is_loopback(ours) or ours == address[0] else ours
