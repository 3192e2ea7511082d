"""One pipe or pseudo-terminal from a rank, cut into whole lines."""

import os
import termios
import tty
from collections.abc import Callable

_LONGEST_HELD = 1 << 20
_TAIL = 8192
_READ_SIZE = 1 << 18


class Transcript:
    """The size and the last bytes of what one rank has written, on all its streams."""

    def __init__(self) -> None:
        self.size = 0
        self._tail = b""
        self.is_prompting = False

    def add(self, data: bytes) -> None:
        self.size += len(data)
        self._tail = (self._tail + data[-_TAIL:])[-_TAIL:]

    @property
    def tail(self) -> str:
        return self._tail.decode(errors="replace")


class Stream:
    """Reads a rank's output without blocking, and delivers lines. Call `flush` when the time `due` has come."""

    def __init__(
        self, transcript: Transcript, deliver: Callable[[bytes], None], *, terminal: bool, hold: float
    ) -> None:
        """An unfinished line is passed on after `hold` seconds, in the hope that its end comes first."""
        try:
            self.fd, self.rank_end = os.openpty() if terminal else os.pipe()
        except OSError:  # a container may have no /dev/pts, or none may be left
            (self.fd, self.rank_end), terminal = os.pipe(), False
        if terminal:
            tty.setraw(self.rank_end, termios.TCSANOW)
        os.set_blocking(self.fd, False)
        self.transcript, self._deliver, self._hold = transcript, deliver, hold
        self.margin = 0  # the columns that the rank's prefix takes
        self.is_terminal = terminal
        self._held = bytearray()
        self.due: float | None = None
        self.ended = False

    def close_rank_end(self) -> None:
        if self.rank_end >= 0:
            os.close(self.rank_end)
            self.rank_end = -1

    def read(self, now: float) -> bool:
        """Read once, and return False if there was nothing to read."""
        try:
            data = os.read(self.fd, _READ_SIZE)
        except BlockingIOError:
            return False
        except OSError:  # a pseudo-terminal ends with an error, not with an empty read
            data = b""
        self.ended = not data
        self.feed(data, now)
        return bool(data)

    def feed(self, data: bytes, now: float) -> None:
        self.transcript.add(data)
        whole = data.rfind(b"\n") + 1
        if whole:
            self._deliver(bytes(self._held) + data[:whole] if self._held else data[:whole])
            self._held, self.due = bytearray(), None
        self._held += data[whole:]
        if self.ended or len(self._held) >= _LONGEST_HELD or b"\r" in data[whole:-1]:
            self.flush()
        elif self._held and self.due is None:
            self.due = now + (min(self._hold, 0.02) if self.transcript.is_prompting else self._hold)

    def flush(self) -> None:
        if self._held:
            self._deliver(bytes(self._held))
        self._held, self.due = bytearray(), None
