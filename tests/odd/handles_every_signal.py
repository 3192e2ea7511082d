"""Logs every signal that can be caught, and takes one of them with sigwait."""

import os
import signal
import sys
import time

seen = []
for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
    signal.signal(number, lambda number, _: seen.append(signal.strsignal(number)))
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
os.kill(os.getpid(), signal.SIGUSR1)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(0.3)
sys.stdout.write(f"{signal.sigwait({signal.SIGUSR1}).name} {seen}\n")
