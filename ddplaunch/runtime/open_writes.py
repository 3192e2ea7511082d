"""Checkpoints that are being written out of the probe's sight: by pickle, by NumPy, or in a child process."""

import re
import time
from collections.abc import Iterable
from typing import NamedTuple

from ..reaper import linux, tree

_CHECKPOINT = re.compile(r"\.(pt|pth|ckpt|safetensors|distcp)(\.\w+)?$")
_DUMP = re.compile(r"\.(pkl|pickle|npz|npy)(\.\w+)?$")
_PERHAPS_A_STREAM = re.compile(r"\.(bin|h5|tar)(\.\w+)?$")
_FRESH = 3.0  # a file that has not changed for this long is merely being kept open


class OpenWrite(NamedTuple):
    pid: int
    fd: int
    path: str

    @property
    def is_checkpoint(self) -> bool:
        return bool(_CHECKPOINT.search(self.path))

    @property
    def is_dump(self) -> bool:
        return bool(_DUMP.search(self.path))

    @property
    def is_open(self) -> bool:
        return linux.open_files(self.pid).get(self.fd) == self.path

    @property
    def is_under_way(self) -> bool:
        changed = linux.rewritten_at(self.pid, self.fd)
        return changed is not None and time.time() - changed < _FRESH


def find(ranks: Iterable[int]) -> list[OpenWrite]:
    pids = [pid for rank in ranks for pid in (rank, *(process.pid for process in tree.descendants(rank)))]
    files = (OpenWrite(pid, fd, path) for pid in pids for fd, path in linux.open_files(pid).items())
    named = (file for file in files if file.is_checkpoint or file.is_dump or _PERHAPS_A_STREAM.search(file.path))
    return [file for file in named if file.is_under_way]
