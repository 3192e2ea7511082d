"""The network interface that gloo and NCCL would pick, by their own rules. No I/O."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .addresses import is_loopback


class Interface(NamedTuple):
    name: str
    address: str = ""  # empty if this host has no such interface


def gloo_picks(environment: Mapping[str, str], known: Sequence[Interface], own_addresses: Sequence[str]) -> Interface:
    """Return gloo's interface. `own_addresses` are what this host's name resolves to."""
    if name := environment.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        return next((interface for interface in known if interface.name == name), Interface(name))
    names = {interface.address: interface.name for interface in known}
    usable = [address for address in own_addresses if address in names or is_loopback(address)] or ["127.0.0.1"]
    return Interface(names.get(usable[0], "lo"), usable[0])


def nccl_picks(environment: Mapping[str, str], known: Sequence[Interface]) -> Interface:
    """Return the interface that NCCL uses for its set-up, and for the data too where there is no InfiniBand."""
    asked = environment.get("NCCL_SOCKET_IFNAME")
    patterns = [asked] if asked else ["ib", "^docker,lo,virbr", "docker", "lo"]
    for pattern in patterns:
        excludes, is_exact, names = pattern.startswith("^"), "=" in pattern[:2], pattern.lstrip("^=").split(",")
        for interface in known:
            matches = interface.name in names if is_exact else interface.name.startswith(tuple(names))
            if matches != excludes:
                return interface
    return Interface(asked or "none")
