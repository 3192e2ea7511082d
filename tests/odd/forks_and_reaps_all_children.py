"""Forks workers that leave by sys.exit with codes of their own, and waits until it has no child at all."""

import contextlib
import os
import sys

import tqdm

for code in range(3):
    if os.fork() == 0:
        sys.exit(code)
codes = []
with contextlib.suppress(ChildProcessError):
    while True:
        codes.append(os.waitstatus_to_exitcode(os.wait()[1]))
sys.stdout.write(f"{tqdm.__name__} {sorted(codes)}\n")
