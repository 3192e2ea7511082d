"""Benchmarks of what a rank does besides its steps, and of the commands."""

import json
import os
import shutil
import statistics
import subprocess
import time

from common import paired, running, show, taking_turns


def ordinary(repeats):
    """Saves, files, copies, logging, loaders and more, in a rank under each launcher in turn. ONLY=WORD picks some."""
    with taking_turns(("ddplaunch", "torchrun --standalone"), "ordinary.py") as runs:
        assert not any(run.process.wait() for run in runs)
        ours, theirs = (json.loads((run.folder / "times.json").read_text()) for run in runs)
    for name in ours:
        own, other = statistics.median(ours[name]), statistics.median(theirs[name])
        show(name + (" (OVER)" if own > max(1.1 * other, other + 20) else ""), own, other, unit="us", digits=0)


def leaving(repeats):
    """From the last line of 2 ranks that have trained to the launcher's exit."""

    def measure(launcher):
        with running(launcher, 2, "ddp.py", "leave") as run:
            assert run.process.wait() == 0
            return (time.monotonic() - run.moment("left.*", 2)) * 1000

    show("last line to exit, 2 ranks", *paired(measure, repeats), unit="ms", digits=0)


def commands(repeats):
    """ps, report, logs, top and stacks beside a running job: 10 records and 6 ranks, then 100, 64 and 1 GB of logs."""
    for records, ranks in ((10, 6), (100, 64)):
        with running("ddplaunch", ranks, "talks.py", str(records * 100_000 // ranks)) as run:
            run.moment("ready.*", ranks)
            env, runs = os.environ | {"XDG_STATE_HOME": str(run.folder)}, run.folder / "ddplaunch/runs"
            (live,) = runs.iterdir()
            subprocess.run(["ddplaunch", "--no-python", "true"], env=env, check=True, capture_output=True)
            (past,) = set(runs.iterdir()) - {live}
            shutil.copytree(live / "attempt_0", past / "attempt_0", dirs_exist_ok=True)
            for number in range(records - 2):
                twin = shutil.copytree(past, runs / f"{number:06x}", copy_function=os.link)
                info = json.loads((past / "run.json").read_text()) | {"run_id": twin.name}
                (twin / "run.json").unlink()
                (twin / "run.json").write_text(json.dumps(info))
            for command in ("ps --all", "report", "logs", "top --once", "stacks"):
                seconds = [_time_command(command, env) for _ in range(repeats)]
                show(f"{command}: {records} records, {ranks} ranks", statistics.median(seconds))


def _time_command(command, env):
    began = time.monotonic()
    subprocess.run(["ddplaunch", *command.split()], env=env, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - began
