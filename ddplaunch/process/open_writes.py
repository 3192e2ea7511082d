"""Checkpoints that are being written out of the probe's sight: by pickle, by NumPy, or in a child process."""

import re
import time
from collections.abc import Iterable
from typing import NamedTuple

from . import linux, tree

_CHECKPOINT = re.compile(r"\.(pt|pth|ckpt|pkl|pickle|npz|npy|safetensors|distcp|bin|h5|tar)(\.\w+)?$")
_FRESH = 3.0  # a file that has not changed for this long is merely being kept open


class OpenWrite(NamedTuple):
    pid: int
    fd: int
    path: str

    @property
    def is_under_way(self) -> bool:
        is_open = linux.open_files(self.pid).get(self.fd) == self.path
        changed = linux.rewritten_at(self.pid, self.fd) if is_open else None
        return changed is not None and time.time() - changed < _FRESH


def find(ranks: Iterable[int]) -> list[OpenWrite]:
    pids = [pid for rank in ranks for pid in (rank, *(process.pid for process in tree.descendants(rank)))]
    files = (OpenWrite(pid, fd, path) for pid in pids for fd, path in linux.open_files(pid).items())
    return [file for file in files if _CHECKPOINT.search(file.path) and file.is_under_way]
