"""The order of the nodes that torch's rendezvous has gathered. No I/O."""

import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class Arrival:
    host: str
    asked_rank: int | None


def _natural(host: str) -> list[str | int]:
    """Return a key that sorts node7 before node66."""
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"(\d+)", host.lower()))]


def in_order(arrivals: Sequence[Arrival]) -> list[int]:
    """Return the positions in `arrivals`, node 0's first.

    A node that asks for a rank that is taken, or beyond the last, gets the next that there is. That is no error:
    torchrun ignores --node-rank with these backends, so many commands give every node the same rank.
    """
    by_host = sorted(range(len(arrivals)), key=lambda position: _natural(arrivals[position].host))
    asked = {position: rank for position in by_host if (rank := arrivals[position].asked_rank) is not None}
    order, place = [position for position in by_host if position not in asked], -1
    for position in sorted(asked, key=asked.__getitem__):
        place = max(asked[position], place + 1)
        order.insert(place, position)
    return order
