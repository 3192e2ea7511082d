"""Running a job under either launcher, and pairing the results."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))
import descendants

JOBS = Path(__file__).parent / "jobs"
LAUNCHERS = ("ddplaunch", "torchrun")
LIMIT = 300
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


class Run:
    def __init__(self, launcher, ranks, words, folder, stdout, env):
        self.folder = folder
        environment = os.environ | {"XDG_STATE_HOME": str(folder), "TMPDIR": str(folder), **env}
        words = [str(JOBS / word) if word.endswith(".py") else word for word in words]
        self.began = time.monotonic()
        self.process = subprocess.Popen(
            [*launcher.split(), "--nproc-per-node", str(ranks), *words],
            cwd=folder,
            env=environment,
            stdout=stdout,
            stderr=subprocess.DEVNULL,
        )

    def moment(self, pattern, count=1):
        """The latest of the times that the job writes into `count` files."""

        def written():
            texts = [path.read_text() for path in self.folder.glob(pattern)]
            return len(texts) >= count and all(texts) and max(map(float, texts))

        found = descendants.wait_until(lambda: written() or self.process.poll() is not None, LIMIT, poll=0.05)
        if not found or not written():
            raise RuntimeError(f"{self.process.args} never wrote {pattern}")
        return written()


@contextlib.contextmanager
def running(launcher, ranks, *words, stdout=subprocess.DEVNULL, env=None):
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield Run(launcher, ranks, words, Path(folder), stdout, env or {})
        finally:
            descendants.kill_all()


@contextlib.contextmanager
def taking_turns(launchers, script, *words, **options):
    """One rank under each launcher. Its last arguments are the pipe that gives it its turn, and the next one's."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        pipes = [f"{folder}/{number}" for number in range(len(launchers))]
        for pipe in pipes:
            os.mkfifo(pipe)
        stack.enter_context(open(pipes[0], "r+b", buffering=0)).write(b".")
        yield [
            stack.enter_context(running(launcher, 1, script, *words, own, following, env=ONE_THREAD, **options))
            for launcher, own, following in zip(launchers, pipes, [*pipes[1:], pipes[0]], strict=True)
        ]


def paired(measure, repeats, launchers=LAUNCHERS):
    """Medians, with the launchers taking turns so that drift hits them alike."""
    rounds = [[measure(launcher) for launcher in launchers] for _ in range(repeats)]
    return [statistics.median(results) for results in zip(*rounds, strict=True)]


def show(name, ours, theirs=None, unit="s", digits=2):
    line = f"{name:52} {ours:10.{digits}f} {unit:6}"
    if theirs is not None:
        line += f" torchrun {theirs:10.{digits}f} {unit:6} ratio {theirs / ours if ours else float('inf'):6.2f}"
    print(line, flush=True)
