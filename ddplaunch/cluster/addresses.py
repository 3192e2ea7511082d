"""Listening sockets for torch's store, and the addresses that others reach us by."""

import contextlib
import errno
import ipaddress
import os
import socket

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
    """On loopback alone if `host` is that. Any other name may reach us through any interface."""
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

    try:
        for connection in psutil.net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN and connection.laddr[1:] == (port,) and connection.pid:
                return f" by pid {connection.pid} ({psutil.Process(connection.pid).name()})"
    except (psutil.Error, OSError):
        pass
    return ""


def is_listening_on(port: int) -> bool:
    """This very process. Its own descriptors tell even where the kernel has no table of sockets, as in gVisor."""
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


def interfaces() -> list[tuple[str, str]]:
    """The name and the address of those that are up, IPv4 first. Link-local ones are of no use without a scope."""
    import psutil

    known, down = {}, set()
    with contextlib.suppress(OSError):  # a sandbox may tell of neither, or not of their states
        known = psutil.net_if_addrs()
        down = {name for name, state in psutil.net_if_stats().items() if not state.isup}
    return [
        (name, entry.address)
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, entries in known.items()
        for entry in entries
        if entry.family == family and name not in down and not entry.address.startswith("fe80")
    ]


def is_own(address: str) -> bool:
    return is_loopback(address) or any(address == ours for _, ours in interfaces())


def address_towards(host: str) -> str:
    """Our address on the route to `host`; that name itself if it is this machine. Sends nothing."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            ours: str = probe.getsockname()[0]
    except OSError:
        return socket.getfqdn()
    return host if is_loopback(ours) or ours == address[0] else ours
