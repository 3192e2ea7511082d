"""A file that a rank's output is appended to."""

import os


class LogFile:
    """Appends to one file, which it opens for each batch so that a thousand ranks cost no descriptors.

    With a limit, a full file is renamed to `.1`. A failed write raises nothing and is left in `error`. It has no lock.
    """

    def __init__(self, path: str, limit: int | None = None) -> None:
        self.path, self._limit = path, limit
        self._size = 0
        self.error: OSError | None = None

    def write(self, data: bytes) -> None:
        try:
            if self._limit and self._size >= self._limit:
                os.replace(self.path, self.path + ".1")
                self._size = 0
            with open(self.path, "ab") as file:
                self._size += file.write(data[-self._limit :] if self._limit else data)
        except OSError as error:
            self.error = error
