"""Reads the ranks' output in a run record, as it grows."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from .records import DamagedRecord, RunRecord


def _numbers(folder: Path, pattern: str) -> list[int]:
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise DamagedRecord(f"{folder} cannot be read: {error.strerror}") from None
    return sorted(int(found[1]) for name in names if (found := re.fullmatch(pattern, name)))


def attempts_of(record: RunRecord) -> list[int]:
    return _numbers(record.folder, r"attempt_(\d+)")


def ranks_of(record: RunRecord, attempt: int) -> list[int]:
    return _numbers(record.log_path(attempt, 0).parent, r"rank(\d+)\.log")


class LogReader:
    """Follows one rank's log. Each `read` returns what has been added since the last."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._position: tuple[int, int] | None = None  # the file's inode, and how much of it has been read
        self._unfinished = b""

    def _pieces(self) -> Iterator[bytes]:
        """A log that is full is renamed, so what is new may begin in the older file."""
        for path in (self._path.with_suffix(".log.1"), self._path):
            if path.exists() and not path.is_file():  # to open a pipe would block
                raise DamagedRecord(f"{path} is damaged (it is not a file)")
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                inode = os.fstat(file.fileno()).st_ino
                is_known = self._position is not None and self._position[0] == inode
                if is_known or self._position is None or path == self._path:
                    file.seek(self._position[1] if self._position and is_known else 0)
                    yield file.read()
                    self._position = inode, file.tell()

    def read(self, *, only_whole_lines: bool = False) -> bytes:
        try:
            data = self._unfinished + b"".join(self._pieces())
        except OSError as error:
            raise DamagedRecord(f"{self._path} cannot be read: {error.strerror}") from None
        end = data.rfind(b"\n") + 1 if only_whole_lines else len(data)
        self._unfinished = data[end:]
        return data[:end]
