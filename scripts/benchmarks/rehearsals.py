"""Benchmarks of --smoke and --check."""

import time

from common import JOBS, paired, running, show

EXAMPLE = str(JOBS.parents[2] / "examples/resumes_badly.py")


def checking(repeats):
    """A small job under each check, beside its smoke test."""

    def measure(launcher):
        with running(launcher, 2, EXAMPLE) as run:
            assert run.process.wait() in (0, 66)
            return time.monotonic() - run.began

    flags = ["--smoke", "--smoke --no-sandbox", "--check resume --restart-args=--resume", "--check scaling"]
    for name, seconds in zip(flags, paired(measure, repeats, [f"ddplaunch {each}" for each in flags]), strict=True):
        show(name, seconds)


def half_precision(repeats):
    """A step of a convolution and a transformer layer under --cpu, for each type of autocast."""

    def measure(kind):
        with running("ddplaunch --cpu", 1, "half_precision.py", kind) as run:
            return run.moment("seconds") * 1000

    kinds = ["float32", "float16", "bfloat16"]
    for kind, milliseconds in zip(kinds, paired(measure, repeats, kinds), strict=True):
        show(f"a step in {kind}", milliseconds, unit="ms", digits=0)
