"""Reads the files that `--nccl-debug` has NCCL write."""

from collections.abc import Sequence
from contextlib import suppress

_MOST_NCCL_WARNINGS = 3


def nccl_warnings(paths: Sequence[str]) -> list[str]:
    """The first few distinct warnings in the ranks' NCCL logs."""
    found: dict[str, str] = {}
    for path in paths:
        with suppress(OSError), open(path, "rb") as log:
            log.seek(max(log.seek(0, 2) - (4 << 20), 0))
            for line in log:
                if text := line.partition(b"NCCL WARN ")[2].decode(errors="replace").strip()[:300]:
                    found.setdefault(text, f"NCCL warned: {text} (in {path})")
    return list(found.values())[:_MOST_NCCL_WARNINGS]
