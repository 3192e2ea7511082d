"""Our own stdout and stderr, either of which may be full or closed. The ranks' output does not pass through here."""

import io
import select
import sys
from typing import Any, TextIO

from ..errors import LaunchError


class _Stdout(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            while (written := super().write(data)) is None:  # another process has made it non-blocking
                select.select([], [self], [])
        except BrokenPipeError:  # its reader has seen enough, as `head` does
            raise
        except OSError as error:
            raise LaunchError(f"cannot write to stdout: {error.strerror}", 1) from None
        return written


class _ClosedStdout(io.FileIO):
    def write(self, data: Any) -> int:
        raise LaunchError("cannot write to stdout: it is closed", 1)


class _Stderr(io.FileIO):
    def write(self, data: Any) -> int:
        """A remark that cannot be made must not cost the user the command's output."""
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def _as_text(raw: io.FileIO, original: TextIO | None, errors: str) -> TextIO:
    encoding = original.encoding if original else None
    return io.TextIOWrapper(io.BufferedWriter(raw), encoding, errors, line_buffering=True)


def guard() -> None:
    """From here on a failed write to stdout is a `LaunchError`. Descriptors 1 and 2 must be open."""
    stdout = _Stdout if sys.stdout else _ClosedStdout
    # Past runs hold whatever their users typed, which the encoding may lack.
    sys.stdout = _as_text(stdout(1, "w", closefd=False), sys.stdout, "replace")
    sys.stderr = _as_text(_Stderr(2, "w", closefd=False), sys.stderr, "backslashreplace")
