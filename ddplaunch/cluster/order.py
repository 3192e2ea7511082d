"""The order of the nodes that torch's rendezvous has gathered. No I/O."""

import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class Arrival:
    host: str
    asked_rank: int | None


def natural(host: str) -> list[str | int]:
    """A key that sorts node7 before node66."""
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"(\d+)", host.lower()))]


def in_order(arrivals: Sequence[Arrival]) -> list[int]:
    """Positions in `arrivals`, node 0's first. A rank that is taken, or beyond the last, gets the next that there is.

    Neither is an error: torchrun ignores the flag here, so commands that give every node the same rank abound.
    """
    by_host = sorted(range(len(arrivals)), key=lambda position: natural(arrivals[position].host))
    asked = {position: rank for position in by_host if (rank := arrivals[position].asked_rank) is not None}
    order, place = [position for position in by_host if position not in asked], -1
    for position in sorted(asked, key=asked.__getitem__):
        place = max(asked[position], place + 1)
        order.insert(place, position)
    return order
