"""The adapter for torch's flight recorder, whose calls and variables are private."""

import os
import pickle
import sys
from typing import Any

Entry = dict[str, Any]

_OLDEST_TESTED, _NEWEST_TESTED = (2, 4), (2, 14)
TESTED_VERSIONS = " to ".join(f"{major}.{minor}" for major, minor in (_OLDEST_TESTED, _NEWEST_TESTED))
_USUAL_SIZE = 2000  # torch's own default, from 2.11 on
_SIZE_VARIABLE, _OLD_SIZE_VARIABLE = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
_NCCL, _OTHERS = "_dump_nccl_trace", "_dump_fr_trace"


def torch_version() -> tuple[int, ...]:
    return tuple(map(int, sys.modules["torch"].__version__.split(".")[:2]))


def is_tested_version() -> bool:
    return _OLDEST_TESTED <= torch_version() <= _NEWEST_TESTED


def _is_on(*variables: str, default: bool = False) -> bool:
    given = [os.environ[name].lower() for name in variables if name in os.environ]
    return given[0] not in ("0", "n", "no", "f", "false") if given else default


def turn_on() -> None:
    """Just before the first group, so that a script's own setting counts too. The old name draws a warning from 2.8."""
    if torch_version() < (2, 11) and not {_SIZE_VARIABLE, _OLD_SIZE_VARIABLE} & os.environ.keys():
        os.environ[_SIZE_VARIABLE if torch_version() >= (2, 8) else _OLD_SIZE_VARIABLE] = str(_USUAL_SIZE)


def size() -> int:
    given = os.environ.get(_SIZE_VARIABLE) or os.environ.get(_OLD_SIZE_VARIABLE, "")
    return int(given) if given.isdecimal() else _USUAL_SIZE


def waits_on_host() -> bool:
    """Then no watchdog retires NCCL's entries, and their states are those of events that have been reused."""
    return _is_on("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")


def enforces_timeouts() -> bool:
    return waits_on_host() or _is_on("TORCH_NCCL_ASYNC_ERROR_HANDLING", default=True)


def survives_timeouts() -> bool:
    """Otherwise NCCL's watchdog ends the process, and the script has nothing to catch."""
    return waits_on_host() or os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") == "2"


def keeps_events() -> bool:
    """Without its cache, torch frees CUDA events that an entry which was never retired still points at."""
    return torch_version() >= (2, 6) and _is_on("TORCH_NCCL_CUDA_EVENT_CACHE", default=True)


def _dump(recorder: str, *, entries: bool, frames: bool = False, only_active: bool = False) -> dict[str, Any]:
    dump = getattr(sys.modules["torch"]._C._distributed_c10d, recorder, None)
    if dump is None:
        return {}
    return dict(pickle.loads(dump(includeCollectives=entries, includeStackTraces=frames, onlyActive=only_active)))


def statuses(*, only_nccl: bool = False) -> list[tuple[int, int]]:
    """For each group, the numbers of the last collective entered and of the last finished."""
    recorders = [_NCCL] if only_nccl else [_NCCL, _OTHERS]
    found = [status for name in recorders for status in _dump(name, entries=False).get("pg_status", {}).values()]
    return [(int(status["last_enqueued_collective"]), int(status["last_completed_collective"])) for status in found]


def _has_native_frames() -> bool:
    """Naming those takes minutes."""
    return _is_on("TORCH_FR_CPP_STACK", "TORCH_NCCL_TRACE_CPP_STACK")


def other_entries(*, all_frames: bool = False) -> list[Entry]:
    return list(_dump(_OTHERS, entries=True, frames=all_frames and not _has_native_frames()).get("entries", []))


def nccl_entries(*, all_frames: bool = False) -> list[Entry]:
    """Oldest first, and the unfinished ones with their frames. This queries CUDA events."""
    entries = _dump(_NCCL, entries=True, frames=all_frames and not _has_native_frames()).get("entries", [])
    if all_frames or _has_native_frames() or all(entry["retired"] for entry in entries):
        return list(entries)
    unfinished = _dump(_NCCL, entries=True, frames=True, only_active=True)["entries"]
    active = {entry["record_id"]: entry for entry in unfinished}
    return [active.get(entry["record_id"], entry) for entry in entries]
