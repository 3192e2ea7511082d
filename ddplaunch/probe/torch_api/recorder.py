"""torch's flight recorders, and the variables that change what they and NCCL's watchdog do."""

import os
import pickle
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

Entry = dict[str, Any]

_USUAL_SIZE = 2000  # torch's own default, from 2.11 on
_SIZE_VARIABLE, _OLD_SIZE_VARIABLE = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"


class GroupStatus(NamedTuple):
    """The numbers of a group's last operation to be queued, and of the last that was seen to finish."""

    queued: int
    finished: int


@dataclass(frozen=True)
class Recorder:
    """A ring of the latest operations, shared by all groups of one backend. Every call here holds the GIL."""

    function: str
    backend: str = ""  # names the ring, where one function serves several

    def _dump(self, *, entries: bool = False, frames: bool = False, only_active: bool = False) -> dict[str, Any]:
        dump = getattr(sys.modules["torch"]._C._distributed_c10d, self.function)
        which = {"backend": self.backend} if self.backend else {}
        pickled = dump(includeCollectives=entries, includeStackTraces=frames, onlyActive=only_active, **which)
        return dict(pickle.loads(pickled))

    def exists(self) -> bool:
        try:
            self._dump()
        except (AttributeError, TypeError):  # no such function, or one that takes no `backend`
            return False
        return True

    def group_names(self) -> set[str]:
        return set(self._dump()["pg_config"])

    def statuses(self) -> dict[int, GroupStatus] | None:
        """Return each group's status by `pg_id`, or None on torch 2.4. This is cheap, and makes no CUDA call."""
        statuses = self._dump().get("pg_status")
        if statuses is None:
            return None
        return {
            int(group): GroupStatus(int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
            for group, status in statuses.items()
        }

    def entries(self, *, with_frames: bool) -> list[Entry]:
        """Return the entries, oldest first. The time that this takes grows with the ring."""
        return list(self._dump(entries=True, frames=with_frames and not _has_native_frames()).get("entries", []))

    def frames_of_unfinished(self) -> dict[int, list[Entry]]:
        """Return unfinished entries' frames by `record_id`. This call is the slowest: torch names the whole ring's."""
        if _has_native_frames():
            return {}
        unfinished = self._dump(entries=True, frames=True, only_active=True).get("entries", [])
        return {entry["record_id"]: entry["frames"] for entry in unfinished}


def torch_version() -> tuple[int, ...]:
    return tuple(map(int, sys.modules["torch"].__version__.split(".")[:2]))


def _is_on(*variables: str, default: bool = False) -> bool:
    given = [os.environ[name].lower() for name in variables if name in os.environ]
    return given[0] not in ("0", "n", "no", "f", "false") if given else default


def turn_on() -> None:
    """Turn the recorder on. Call this just before the first group, so that a script's own setting counts too.

    From torch 2.8, the variable's old name draws a warning.
    """
    if torch_version() < (2, 11) and not {_SIZE_VARIABLE, _OLD_SIZE_VARIABLE} & os.environ.keys():
        os.environ[_SIZE_VARIABLE if torch_version() >= (2, 8) else _OLD_SIZE_VARIABLE] = str(_USUAL_SIZE)


def size() -> int:
    given = os.environ.get(_SIZE_VARIABLE) or os.environ.get(_OLD_SIZE_VARIABLE, "")
    return int(given) if given.isdecimal() else _USUAL_SIZE


def _has_native_frames() -> bool:
    """Naming C++ frames takes minutes, so no frames are asked for when torch records those."""
    return _is_on("TORCH_FR_CPP_STACK", "TORCH_NCCL_TRACE_CPP_STACK")


def waits_on_host() -> bool:
    """In NCCL's blocking mode there is no watchdog, and `wait` itself raises at a timeout."""
    return _is_on("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")


def enforces_timeouts() -> bool:
    return waits_on_host() or _is_on("TORCH_NCCL_ASYNC_ERROR_HANDLING", default=True)


def survives_timeouts() -> bool:
    """Whether a timeout on NCCL raises in the script. By default the watchdog ends the process instead."""
    return waits_on_host() or os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") == "2"


def keeps_events() -> bool:
    """Without its cache, torch frees CUDA events that an entry which was never retired still points at."""
    return torch_version() >= (2, 6) and _is_on("TORCH_NCCL_CUDA_EVENT_CACHE", default=True)
