"""Signals to the launcher: stop, kill now, suspend, and those that are passed on."""

import functools
import os
import signal
import time
from collections.abc import Callable, Sequence

from .loop import Loop

# nohup, and a shell's `&` in a script, ask for these to be ignored.
_RESPECTED_IF_IGNORED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
_SAME_KEYPRESS = 0.05  # `timeout` and sudo deliver one signal twice


class Interrupts:
    def __init__(self, loop: Loop, stop_signals: Sequence[int]) -> None:
        self.signum = 0
        self.by = ""  # in words, if it was not a signal
        self.is_urgent = False
        self.pass_on: Callable[[int], None] = lambda signum: None
        self.suspend_job: Callable[[bool], None] = lambda suspended: None
        self.on_ctrl_c: Callable[[], None] = lambda: None
        self._last_ctrl_c: float | None = None
        self.ignored = [signum for signum in _RESPECTED_IF_IGNORED if signal.getsignal(signum) == signal.SIG_IGN]
        if signal.SIGINT not in (*stop_signals, *self.ignored):
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        for signum in _PASSED_ON:
            loop.on_signal(signum, functools.partial(lambda signum: self.pass_on(signum), signum))
        for stop_signal in set(stop_signals) - set(self.ignored):
            loop.on_signal(stop_signal, functools.partial(self.request_stop, stop_signal))
        if signal.SIGTSTP not in stop_signals and signal.getsignal(signal.SIGTSTP) != signal.SIG_IGN:
            loop.on_signal(signal.SIGTSTP, self._suspend)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    @property
    def has_had_ctrl_c(self) -> bool:
        return self._last_ctrl_c is not None

    def request_stop(self, signum: int, by: str = "") -> None:
        if not self.signum:
            self.signum, self.by = signum, by
        if signum == signal.SIGINT:
            self.on_ctrl_c()
            now = time.monotonic()
            self.is_urgent |= self._last_ctrl_c is not None and now - self._last_ctrl_c > _SAME_KEYPRESS
            self._last_ctrl_c = self._last_ctrl_c or now

    def _suspend(self) -> None:
        self.suspend_job(True)
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTSTP)  # returns once the shell continues us
        signal.signal(signal.SIGTSTP, handler)
        self.suspend_job(False)
