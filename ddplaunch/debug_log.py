"""`--debug-log`: the traceback of every fault that we swallow. Not `logging`, which in a rank belongs to the script."""

import contextlib
import os
import time
import traceback

from .masking import mask_text

_path = ""


def write_to(path: str) -> None:
    global _path
    _path = path


def swallowed(what: str) -> None:
    """Log the exception that is being handled. `what` says what we were doing."""
    if _path:
        entry = f"{time.strftime('%F %T')} pid {os.getpid()}: {what}\n{traceback.format_exc()}\n"
        with contextlib.suppress(OSError), open(_path, "a", errors="replace") as file:
            file.write(mask_text(entry))
