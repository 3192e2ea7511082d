"""Benchmarks that need a GPU. They run only when they are named, as scripts/gpu-check does."""

import contextlib
import json
import os
import statistics
import subprocess
import tempfile
from functools import partial

from common import paired, running, show
from one_node import time_restart, time_start


def gpu_steps(repeats):
    """DDP steps on one GPU, short and long. A rank under each launcher takes turns, in blocks of steps."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        pipes = [f"{folder}/ours", f"{folder}/theirs"]
        for pipe in pipes:
            os.mkfifo(pipe)
        runs = [
            stack.enter_context(running(launcher, 1, "gpu_steps.py", *order, str(repeats * 5), stdout=subprocess.PIPE))
            for launcher, order in (("ddplaunch", pipes), ("torchrun --standalone", pipes[::-1]))
        ]
        stack.enter_context(open(pipes[0], "r+b", buffering=0)).write(b".")
        ours, theirs = (json.loads(run.process.communicate()[0]) for run in runs)
    for name in ours:
        own, other = statistics.median(ours[name]), statistics.median(theirs[name])
        show(f"{name} ({own / other - 1:+.2%})", own, other, unit="us", digits=0)


def gpu_start(repeats):
    """To the first step on NCCL, and from a crash to the next attempt's. Ranks share a GPU where there are too few."""
    os.environ["DEVICE"] = "cuda"
    try:
        for ranks in (1, 4):
            show(
                f"on NCCL: command to first step, {ranks} ranks", *paired(partial(time_start, "ddp.py", ranks), repeats)
            )
        show("on NCCL: crash to first step, 2 ranks", *paired(partial(time_restart, "ddp.py", 2), repeats))
    finally:
        del os.environ["DEVICE"]
