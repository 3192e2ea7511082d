"""Tries another node's port, and says what stood in the way."""

import errno
import socket
from dataclasses import dataclass
from typing import Literal

from .. import network
from ..protocol.cluster import GatheringStatus
from ..words import listing
from . import addresses

# "stranger" and "other_store" are for the caller to find, on a port that is open.
Outcome = Literal["open", "unknown_name", "refused", "no_route", "silent", "stranger", "other_store"]
PATIENCE = 4.0  # longer than the kernel looks for a neighbour, so that a host which is down has one outcome

WHAT_HAPPENED: dict[Outcome, str] = {
    "unknown_name": "the name does not resolve",
    "refused": "the port refuses connections",
    "no_route": "there is no route to it",
    "silent": "nothing answers, as behind a firewall",
    "stranger": "something else answers there",
    "other_store": "something else answers there: a store of torch's that is not ddplaunch's",
}
_FIXES: dict[Outcome, str] = {
    "unknown_name": "Give the address of that node in place of its name.",
    "refused": "Start the launcher there, and give all nodes the same address and port.",
    "no_route": "Check the address, that the host is up, and that no firewall rejects the port.",
    "silent": "Check the address, and open the port. gloo and NCCL need other ports too, which they pick at random.",
    "stranger": "Check the address, or choose another port on all nodes.",
    "other_store": "Run ddplaunch on all nodes, and give each job a port of its own.",
}
_NOT_LOOPBACK = "If the nodes are different machines, give an address that all of them can reach."


@dataclass(frozen=True)
class Knock:
    outcome: Outcome
    address: str = ""  # what the name resolved to


def resolve(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def outcome_of(error: OSError) -> Outcome:
    if isinstance(error, ConnectionRefusedError):
        return "refused"
    return "silent" if isinstance(error, TimeoutError) or error.errno == errno.ETIMEDOUT else "no_route"


def knock(host: str, port: int, patience: float = PATIENCE) -> Knock:
    failures = []
    for address in resolve(host):
        try:
            socket.create_connection((address, port), patience).close()
        except OSError as error:
            failures.append(Knock(outcome_of(error), address))
        else:
            return Knock("open", address)
    # A name's IPv6 address often has no route, which says less than what its other address does.
    return min(failures, key=lambda failure: failure.outcome == "no_route", default=Knock("unknown_name"))


def _loopback_note(host: str, address: str) -> str:
    return f"{host} is loopback" if host == address else f"{host} resolves to loopback ({address})"


def waiting_for(whom: str, host: str, port: int, found: Knock) -> GatheringStatus:
    """Return the status of a node that has not got through yet."""
    waiting = f"waiting for {whom} at {addresses.with_port(host, port)}"
    if found.outcome == "open":
        return GatheringStatus(waiting)
    happened, fix = WHAT_HAPPENED[found.outcome], _FIXES[found.outcome]
    if addresses.is_loopback(found.address):
        happened = f"{_loopback_note(host, found.address)}, which is this machine, and {happened}"
        fix = f"{_NOT_LOOPBACK} {fix}"
    elif found.address not in ("", host):
        waiting += f" ({found.address})"
    return GatheringStatus(f"{waiting}: {happened}", fix)


def listening(who: str, host: str, port: int) -> GatheringStatus:
    """Return the status of the node that the others call as `host`. The only obstacle that it can see is that name."""
    ours = [address for _, address in network.interfaces() if not addresses.is_loopback(address)]
    text, resolved = f"{who} listens on port {port}" + (f" at {listing(ours)}" if ours else ""), resolve(host)
    if not resolved:
        return GatheringStatus(f"{text}, but the name {host} does not resolve there", _FIXES["unknown_name"])
    if all(map(addresses.is_loopback, resolved)):
        return GatheringStatus(f"{text}, but {_loopback_note(host, resolved[0])} there", _NOT_LOOPBACK)
    if ours and set(ours).isdisjoint(resolved):
        return GatheringStatus(f"{text}, and {resolved[0]} is none of these", "Check the address that the nodes have.")
    return GatheringStatus(text, "A missing node that has started says on its own screen what stops it.")
