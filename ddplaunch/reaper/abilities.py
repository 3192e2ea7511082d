"""What ddplaunch does without, where the kernel or a sandbox such as gVisor lacks what that needs."""

import os

from . import linux


def missing() -> list[str]:
    """List each ability that is off, with the reason."""
    if not linux.has_proc():
        return ["the warm start, and all that is read about processes (/proc is another pid namespace's, or absent)"]
    is_there = {
        "the warm start (no subreaper)": linux.has_subreapers(),
        "counting file I/O as progress (no /proc/PID/io)": linux.io(os.getpid()) is not None,
        "the watch on memory growth (no /proc/PID/smaps_rollup)": os.path.exists("/proc/self/smaps_rollup"),
        "the check that a file has one writer (no /proc/locks)": os.path.exists("/proc/locks"),
    }
    return [ability for ability, is_on in is_there.items() if not is_on]
