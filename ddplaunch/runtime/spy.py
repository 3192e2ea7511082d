"""Looks into a rank from outside, with the optional py-spy. These calls block."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from typing import Any

from ..probe.stacks import Site, as_profile, frames_at
from ..protocol.frames import Frame
from ..protocol.time_split import Profile

WAIT = 2.5
_NATIVE_FRAMES = 6


def find() -> str | None:
    return shutil.which("py-spy", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))


def _main_thread(pid: int, mode: str) -> list[dict[str, Any]]:
    """Innermost first; nothing if py-spy fails, or may not attach."""
    try:
        command = [find() or "py-spy", "dump", mode, "--json", "--pid", str(pid)]
        threads = json.loads(
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=WAIT).stdout
        )
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return []
    mains = (thread for thread in threads if thread["os_thread_id"] == pid or thread["thread_name"] == "MainThread")
    return list(next(mains, {"frames": []})["frames"])


def python_frames(pid: int) -> list[Frame]:
    """Only reads its memory, so that a job which goes on is not disturbed."""
    found = _main_thread(pid, "--nonblocking")
    return frames_at([(frame["filename"], frame["line"], frame["name"]) for frame in reversed(found)])


def profile(pid: int, seconds: float) -> Profile | None:
    """Of its main thread. None if py-spy fails, or may not attach."""
    command = [find() or "py-spy", "record", "--nonblocking", "--idle", "--threads", "--full-filenames"]
    command += ["--format", "raw", "--duration", str(max(round(seconds), 1)), "--pid", str(pid)]
    try:
        with tempfile.NamedTemporaryFile("r", errors="replace") as file:
            subprocess.run(
                [*command, "--output", file.name], stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds + WAIT
            )
            lines = file.read().splitlines()
    except (OSError, subprocess.TimeoutExpired):
        return None
    counts = Counter[tuple[Site, ...]]()
    for stack, _, count in (line.rpartition(" ") for line in lines):
        thread, *frames = stack.split(";")
        if "MainThread" in thread or f"({pid})" in thread:
            parts = filter(None, (re.fullmatch(r"(.*?) \((.*):(\d+)\)", frame) for frame in frames))
            counts[tuple((part[2], int(part[3]), part[1].rpartition(".")[2]) for part in parts)] += int(count)
    return as_profile(counts, "py-spy") if counts else None


def native_frames(pid: int) -> list[str]:
    """Those on top of the main thread's Python stack. This pauses the rank."""
    names = []
    for frame in _main_thread(pid, "--native"):
        if frame["filename"].endswith(".py"):
            break
        if not frame["name"].startswith("0x"):
            names.append(f"{frame['name'][:100]} ({os.path.basename(frame['filename'])})")
    return names[:_NATIVE_FRAMES]
