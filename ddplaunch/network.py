"""This host's network interfaces."""

import contextlib
import socket


def interfaces() -> list[tuple[str, str]]:
    """Return (name, address) of each interface that is up, IPv4 first. Link-local addresses are of no use to us."""
    import psutil

    known, down = {}, set()
    with contextlib.suppress(OSError):  # a sandbox may hide the interfaces, or only their states
        known = psutil.net_if_addrs()
        down = {name for name, state in psutil.net_if_stats().items() if not state.isup}
    return [
        (name, entry.address)
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, entries in known.items()
        for entry in entries
        if entry.family == family and name not in down and not entry.address.startswith("fe80")
    ]
