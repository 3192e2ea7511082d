"""Checks its own timer with time.monotonic mocked to give just two readings, while real time passes."""

import sys
import time
from unittest import mock


def timed(work):
    began = time.monotonic()
    work()
    return time.monotonic() - began


with mock.patch("time.monotonic", side_effect=[100.0, 103.5]):
    seconds = timed(lambda: time.sleep(0.6))
sys.stdout.write(f"{seconds}\n")
