"""Benchmarks of --smoke and --check."""

import time

from common import JOBS, paired, running, show

EXAMPLE = str(JOBS.parents[2] / "examples/resumes_badly.py")


def _show_times(label, commands, repeats, *job, exit_codes=(0,)):
    def measure(flags):
        with running(f"ddplaunch {flags}", 2, *job) as run:
            assert run.process.wait() in exit_codes
            return time.monotonic() - run.began

    for flags, seconds in zip(commands, paired(measure, repeats, commands), strict=True):
        show(label + flags, seconds)


def checking(repeats):
    """Jobs of 18, 2.5M and 25M parameters under each check, beside 20 updates without a rehearsal."""
    commands = ["--smoke", "--smoke --no-sandbox", "--check resume --restart-args=--resume", "--check scaling"]
    _show_times("", ["--cpu --max-steps 20", *commands], repeats, EXAMPLE, exit_codes=(0, 66))
    commands = ["--max-steps 20", "--smoke", "--check resume", "--check scaling"]
    _show_times("2.5M in 100 tensors: ", commands, repeats, "deep.py", "50")
    _show_times("25M in 1,000 tensors: ", commands, repeats, "deep.py", "500")


def half_precision(repeats):
    """A step of a convolution and a transformer layer under --cpu, for each type of autocast."""

    def measure(kind):
        with running("ddplaunch --cpu", 1, "half_precision.py", kind) as run:
            return run.moment("seconds") * 1000

    kinds = ["float32", "float16", "bfloat16"]
    for kind, milliseconds in zip(kinds, paired(measure, repeats, kinds), strict=True):
        show(f"a step in {kind}", milliseconds, unit="ms", digits=0)
