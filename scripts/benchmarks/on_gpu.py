"""Benchmarks that need a GPU. They run only when they are named, as scripts/gpu-check does."""

import json
import os
import statistics
import subprocess
from functools import partial

from common import paired, show, taking_turns
from one_node import time_restart, time_start


def gpu_steps(repeats):
    """DDP steps on one GPU, short and long. A rank under each launcher takes turns, in blocks of steps."""
    launchers = ("ddplaunch", "torchrun --standalone")
    with taking_turns(launchers, "gpu_steps.py", str(repeats * 5), stdout=subprocess.PIPE) as runs:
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
