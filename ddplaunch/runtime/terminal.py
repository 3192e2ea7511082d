"""Restores the terminal's modes: a rank that is killed at a debugger's prompt leaves it without echo."""

import contextlib
import os
import signal
import termios
from collections.abc import Iterator

from ..job.spec import STDOUT


@contextlib.contextmanager
def terminal_restored() -> Iterator[None]:
    def modes() -> object:
        with contextlib.suppress(OSError, termios.error):
            if os.tcgetpgrp(0) == os.getpgrp() and os.isatty(STDOUT):  # not in the background, or under a pager
                return termios.tcgetattr(0)
        return None

    before = modes()
    try:
        yield
    finally:
        if isinstance(before, list) and modes() not in (None, before):
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, before)
