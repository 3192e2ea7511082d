"""Signals to the launcher, which become events."""

import functools
import os
import signal
from collections.abc import Sequence

from ..core.events import Signalled
from .loop import Loop

# nohup, and a shell's `&` in a script, ask for these to be ignored.
_RESPECTED_IF_IGNORED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP)
_ALWAYS_HEARD = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP)


def listen_for_signals(loop: Loop, stop_signals: Sequence[int]) -> None:
    ignored = [signum for signum in _RESPECTED_IF_IGNORED if signal.getsignal(signum) == signal.SIG_IGN]
    if signal.SIGINT not in (*stop_signals, *ignored):
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    for signum in {*stop_signals, *_ALWAYS_HEARD} - set(ignored):
        loop.on_signal(signum, functools.partial(loop.post, Signalled(signum)))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def suspend_ourselves() -> None:
    """Stop this process, and return once the shell continues it."""
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)
