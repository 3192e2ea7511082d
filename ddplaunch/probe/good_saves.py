"""The checkpoints that this rank has written, and in which the guard found no NaN."""

import contextlib
import itertools
import os
from collections import deque
from dataclasses import replace

from ..protocol.nan_origin import GoodSave

_KEPT, _MOST_ENTRIES = 8, 1000
_CLOSED_WITHIN = 2.0  # a file that the script has opened is written to once more


class GoodSaves:
    def __init__(self) -> None:
        self._saves: deque[tuple[GoodSave, os.stat_result]] = deque(maxlen=_KEPT)

    def written(self, save: GoodSave, *, is_good: bool) -> None:
        with contextlib.suppress(OSError):
            status = os.stat(save.path)
            kept = [each for each in self._saves if each[1].st_ino != status.st_ino]
            self._saves = deque([*kept, (save, status)] if is_good else kept, maxlen=_KEPT)

    def still_there(self) -> list[GoodSave]:
        """Under their present names, since a careful script renames what it has saved."""
        found = []
        for save, then in list(self._saves):
            with contextlib.suppress(OSError, StopIteration), os.scandir(os.path.dirname(save.path)) as entries:
                renamed = (
                    each.path for each in itertools.islice(entries, _MOST_ENTRIES) if each.inode() == then.st_ino
                )
                is_in_place = os.path.exists(save.path) and os.stat(save.path).st_ino == then.st_ino
                path = save.path if is_in_place else next(renamed)
                now = os.stat(path)
                if now.st_ino == then.st_ino and abs(now.st_mtime - then.st_mtime) < _CLOSED_WITHIN:
                    found.append(replace(save, path=path))
        return found
