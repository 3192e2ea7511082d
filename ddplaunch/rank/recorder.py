"""The adapter for torch's flight recorder, whose calls and entries are private."""

import json
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from ..observations import Collective, Group

_KEPT = 24
_ITEM_SIZES = {"Double": 8, "Long": 8, "ComplexFloat": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}


@dataclass
class Created:
    members: list[int]
    at_ns: int


def _recorders() -> list[Callable[[bool], Any]]:
    bindings = sys.modules["torch"]._C._distributed_c10d

    def reader(name: str, parse: Callable[[bytes], Any], **options: bool) -> Callable[[bool], Any]:
        return lambda entries: parse(getattr(bindings, name)(includeCollectives=entries, **options))

    found = [reader(name, json.loads) for name in dir(bindings) if name.endswith("_trace_json")]
    if hasattr(bindings, "_dump_nccl_trace") and not hasattr(bindings, "_dump_nccl_trace_json"):
        found.append(reader("_dump_nccl_trace", pickle.loads, includeStackTraces=False))  # made in this process
    return found


def statuses() -> list[tuple[int, int]]:
    """For each group, the numbers of the last collective entered and of the last finished."""
    found = [status for recorder in _recorders() for status in recorder(False).get("pg_status", {}).values()]
    return [(int(status["last_enqueued_collective"]), int(status["last_completed_collective"])) for status in found]


def are_entries_safe_to_read() -> bool:
    """Without its cache, torch frees CUDA events that the recorder may be about to query."""
    return os.environ.get("TORCH_NCCL_CUDA_EVENT_CACHE", "1").lower() not in ("0", "n", "no", "f", "false")


def read_entries() -> list[dict[str, Any]]:
    return [entry for recorder in _recorders() for entry in recorder(True).get("entries", [])]


def summarise(entries: list[dict[str, Any]], created: dict[str, Created]) -> list[Group]:
    """The flight recorder's entries, oldest first, as one record for each group and backend."""
    groups: dict[tuple[str, str], Group] = {}
    misnumbered = set()
    for entry in entries:
        name = entry["process_group"][0]
        backend, _, operation = entry["profiling_name"].partition(":")
        if name not in created or entry["time_created_ns"] < created[name].at_ns:
            continue
        if entry.get("is_p2p"):
            # Some versions of torch count a batch of NCCL sends as a collective, on its participants only.
            misnumbered.add((name, backend))
            continue
        group = groups.setdefault((name, backend), Group(name, backend, 0.0, created[name].members))
        group.timeout = entry.get("timeout_ms", 0) / 1000 or float("inf")
        inputs = zip(entry["input_sizes"], entry.get("input_dtypes", []), strict=False)
        size = sum(prod(shape) * _ITEM_SIZES.get(dtype, 1) for shape, dtype in inputs)
        finished = entry["retired"] or entry["state"] == "completed"
        if group.entered == entry["collective_seq_id"]:  # a coalesced batch has one number and several entries
            group.collectives.pop()
        group.collectives.append(Collective(entry["collective_seq_id"], operation, size, finished))
    for group in groups.values():
        older, latest = group.collectives[:-_KEPT], group.collectives[-_KEPT:]
        group.collectives = [collective for collective in older if not collective.finished][:_KEPT] + latest
    return [replace(group, comparable=key not in misnumbered) for key, group in groups.items()]
