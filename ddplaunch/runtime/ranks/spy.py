"""Looks into a rank from outside, with the optional py-spy. These calls block."""

import json
import os
import shutil
import subprocess
import sys
from typing import Any

from ...probe.stacks import frames_at
from ...protocol.frames import Frame

WAIT = 2.5
_NATIVE_FRAMES = 6


def find() -> str | None:
    return shutil.which("py-spy", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))


def _main_thread(pid: int, mode: str) -> list[dict[str, Any]]:
    """Return the main thread's frames, innermost first, or none if py-spy fails or may not attach."""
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
    """Return the main thread's stack. py-spy only reads memory here, so a job that goes on is not disturbed."""
    found = _main_thread(pid, "--nonblocking")
    return frames_at([(frame["filename"], frame["line"], frame["name"]) for frame in reversed(found)])


def native_frames(pid: int) -> list[str]:
    """Return the native frames on top of the main thread's Python stack. This pauses the rank."""
    names = []
    for frame in _main_thread(pid, "--native"):
        if frame["filename"].endswith(".py"):
            break
        if not frame["name"].startswith("0x"):
            names.append(f"{frame['name'][:100]} ({os.path.basename(frame['filename'])})")
    return names[:_NATIVE_FRAMES]
