"""Why a save has failed."""

import errno
import os

from ...protocol.observations import SaveCause
from .variables import chain_of

_CAUSES: dict[int | None, SaveCause] = {errno.ENOSPC: "disk_full", errno.EDQUOT: "quota", errno.EFBIG: "size_limit"}


def why_it_failed(error: BaseException, path: str, folder: str) -> SaveCause:
    for link in chain_of(error):
        if isinstance(link, OSError) and link.errno in _CAUSES:
            return _CAUSES[link.errno]
    # torch's own writer says only that it failed, so ask the file system.
    import tempfile

    try:
        with tempfile.TemporaryFile(dir=folder) as trial:
            os.posix_fallocate(trial.fileno(), 0, 1 << 16)
            trial.truncate(os.path.getsize(path) + 1)  # a sparse file takes no room
    except OSError as refusal:
        return _CAUSES.get(refusal.errno, "exception")
    return "exception"
