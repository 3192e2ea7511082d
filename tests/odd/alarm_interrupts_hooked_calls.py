"""A fast timer raises from its handler into a loop of Future.result calls; every timeout must arrive."""

import signal
import sys
from concurrent.futures import Future


def time_out(*_):
    raise TimeoutError


signal.signal(signal.SIGALRM, time_out)
future, timeouts = Future(), 0
future.set_result(1)
for _ in range(100):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        for _ in range(1_000_000):
            future.result()
    except TimeoutError:
        timeouts += 1
sys.stdout.write(f"{timeouts} timeouts\n")
