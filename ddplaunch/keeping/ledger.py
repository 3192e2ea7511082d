"""Each process's account of what it has done to checkpoints. It is a file, so that it outlives all our processes."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from ..protocol.codec import dumps, loads

# What is now under a path:
#   good     all the trained weights, and they were checked
#   finite   a checkpoint, or a part of one, from weights that were finite
#   ruined   weights that are not finite
#   unknown  perhaps a checkpoint
#   older    what an earlier step wrote, renamed or copied to here
#   side     a small file that goes with a checkpoint, such as the name of the latest
#   gone     nothing
Content = Literal["good", "finite", "ruined", "unknown", "older", "side", "gone"]

_RUINED = ".ruined"


@dataclass
class Change:
    """All that one step has done to one file or folder."""

    path: str
    step: int  # backward passes begun by then
    update: int = 0
    content: Content = "unknown"
    kept: str = ""  # where what the path held before this step is now
    step_began: float = 0.0  # these two by the wall clock
    saved_at: float = 0.0  # when a save that we saw had ended
    has_failed: bool = False  # that save raised
    is_put_back: bool = False  # by the rank itself, after a failed save
    was_removed: bool = False  # in this step, even if the step wrote the path again
    is_side_file: bool = False
    is_shard: bool = False
    old_metadata: list[int] | None = None  # of a distributed save that has not ended


@dataclass
class Ledger:
    changes: list[Change] = field(default_factory=list)
    finite_until: int = -1  # the last step whose loss was finite, as far as was noted
    ruined_from: int | None = None  # the first step after which the weights may have been as bad as they are now


def changes_in(ledgers: Iterable[Ledger]) -> list[Change]:
    return [change for ledger in ledgers for change in ledger.changes]


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + os.sep)


def write(folder: str, ledger: Ledger) -> None:
    """A ruined rank also leaves an empty file, which its peers can look for without reading every ledger."""
    os.makedirs(folder, mode=0o700, exist_ok=True)
    path = os.path.join(folder, f"{os.getpid()}.json")
    with open(f"{path}.new", "w") as file:
        file.write(dumps(ledger))
    os.replace(f"{path}.new", path)
    if ledger.ruined_from is None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path + _RUINED)
    else:
        open(path + _RUINED, "w").close()


def _names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def is_any_ruined(folder: str) -> bool:
    return any(name.endswith(_RUINED) for name in _names_in(folder))


def read_all(folder: str) -> list[Ledger]:
    ledgers = []
    for name in _names_in(folder):
        if name.endswith(".json"):
            with contextlib.suppress(OSError, ValueError, TypeError), open(os.path.join(folder, name)) as file:
                ledgers.append(loads(Ledger, file.read()))
    return ledgers
