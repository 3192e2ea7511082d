"""Benchmarks of one node."""

import compileall
import json
import operator
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
from common import descendants, paired, running, show, taking_turns

MB = 1e6


def teardown(repeats):
    """A rank's death to all processes gone, with three spinning peers."""

    def measure(launcher):
        with running(launcher, 4, "spin.py") as run:
            run.process.wait()
            descendants.wait_until(lambda: not descendants.alive(), 30)
            return (time.monotonic() - run.moment("died")) * 1000

    show("death to all gone, 4 ranks", *paired(measure, repeats * 2 + 1), unit="ms", digits=0)


def help_text(repeats):
    """--help."""

    def measure(launcher):
        began = time.monotonic()
        subprocess.run([launcher, "--help"], check=True, stdout=subprocess.DEVNULL)
        return (time.monotonic() - began) * 1000

    show("--help", *paired(measure, repeats), unit="ms", digits=0)


def _launcher_processes(run):
    top = psutil.Process(run.process.pid)
    return [top, *(child for child in top.children() if child.name() == "ddp-keeper")]


def _cpu_seconds(processes):
    threads = (
        f"/proc/{process.pid}/task/{thread.id}/schedstat" for process in processes for thread in process.threads()
    )
    return sum(int(open(path).read().split()[0]) for path in threads) / 1e9


def rest(repeats):
    """Memory, and the launcher's CPU, with 8 DDP ranks asleep after their first step."""
    results = []
    for launcher in ("ddplaunch", "torchrun"):
        with running(launcher, 8, "ddp.py", "rest") as run:
            run.moment("step.0.*", 8)
            own = _launcher_processes(run)
            before, began = _cpu_seconds(own), time.monotonic()
            time.sleep(30)
            cpu = 100 * (_cpu_seconds(own) - before) / (time.monotonic() - began)
            whole = sum(process.memory_full_info().pss for process in descendants.alive())
            results.append((sum(process.memory_info().rss for process in own) / MB, cpu, whole / MB))
    own_memory, cpu, whole = zip(*results, strict=True)
    show("launcher's resident memory", *own_memory, unit="MB", digits=0)
    show("launcher's CPU at rest, over 30 s", *cpu, unit="%")
    show("proportional memory of the whole job, 8 ranks", *whole, unit="MB", digits=0)


def relay(repeats):
    """Two ranks write 100-byte lines into a pipe, with prefixes (under torchrun: --tee)."""
    code = "import sys\nfor _ in range(2000): sys.stdout.buffer.write((b'x' * 99 + b'\\n') * 1000)"

    def measure(launcher):
        flags = ["--prefix"] if launcher == "ddplaunch" else ["--tee", "1"]
        with running(launcher, 2, *flags, "--no-python", sys.executable, "-c", code, stdout=subprocess.PIPE) as run:
            lines, began = run.process.stdout.read(1).count(b"\n"), time.monotonic()
            while chunk := run.process.stdout.read1(1 << 20):
                lines, ended = lines + chunk.count(b"\n"), time.monotonic()
            assert lines == 4_000_000 or launcher == "torchrun", lines  # whose tee splits some lines
            return lines * 100 / MB / (ended - began)

    show("rank output relayed", *paired(measure, repeats), unit="MB/s", digits=0)


def scale(repeats):
    """Command to exit for ranks that do nothing."""
    for ranks in (8, 80):

        def measure(launcher, ranks=ranks):
            with running(launcher, ranks, "--no-python", "true") as run:
                assert run.process.wait() == 0
                return time.monotonic() - run.began

        show(f"start to end, {ranks} empty ranks", *paired(measure, repeats))


def probe(repeats):
    """One rank's DDP step, with next to no work in it and with 20 ms."""
    for compute in (0, 0.02):

        def measure(launcher, compute=compute):
            with running(launcher, 1, "steps.py", str(compute), stdout=subprocess.PIPE) as run:
                return float(run.process.communicate()[0])

        ours, theirs = paired(measure, repeats)
        show(f"step with {compute * 1000:.0f} ms of work", ours, theirs, unit="us", digits=0)
        show(f"  the probe's cost ({(ours - theirs) / theirs:.2%})", ours - theirs, unit="us", digits=0)


def time_start(script, ranks, launcher):
    with running(launcher, ranks, script, "rest") as run:
        return run.moment("step.0.*", ranks) - run.began


def start(repeats):
    """Command to the first optimizer step of the last rank."""
    for ranks in (8, 2, 1):
        measure = partial(time_start, "ddp.py", ranks)
        warm, cold, theirs = paired(measure, repeats, ("ddplaunch", "ddplaunch --start cold", "torchrun"))
        show(f"command to first step, {ranks} ranks", warm, theirs)
        show("  with --start cold", cold, theirs)


def in_front(repeats):
    """The same for `ddplaunch torchrun`, where the other launcher imports torch before we get its ranks."""
    for ranks in (8, 2):
        measure = partial(time_start, "ddp.py", ranks)
        show(f"in front of torchrun, {ranks} ranks", *paired(measure, repeats, ("ddplaunch torchrun", "torchrun")))


def restart(repeats):
    """A rank raises, to the first step of the next attempt."""
    for ranks in (8, 2):
        show(f"crash to first step, {ranks} ranks", *paired(partial(time_restart, "ddp.py", ranks), repeats))


def time_restart(script, ranks, launcher):
    # With its shared store, torchrun's second attempt often fails on the first one's keys.
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} if launcher == "torchrun" else {}
    with running(launcher, ranks, "--max-restarts", "1", script, "crash", env=env) as run:
        return run.moment("step.1.*", ranks) - run.moment("crash.0")


def real_imports(repeats):
    """Start and restart of 2 ranks that import datasets, pandas, torch and transformers' Trainer."""
    show("real imports: command to first step", *paired(partial(time_start, "real_imports.py", 2), repeats))
    show("real imports: crash to first step", *paired(partial(time_restart, "real_imports.py", 2), repeats))


def planning(repeats):
    """What it costs to find that a start must be cold, beside a local package of 3,000 files that are all imported."""
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, "package")
        package.mkdir()
        for number in range(3000):
            (package / f"part{number}.py").write_text("import os\n" + "def work(x):\n    return x + 1\n" * 100)
        (package / "__init__.py").write_text("".join(f"from . import part{number}\n" for number in range(3000)))
        script = Path(folder, "train.py")
        script.write_text("import package, time\nopen('began', 'w').write(str(time.monotonic()))\nimport torch")
        compileall.compile_dir(folder, quiet=1)

        def measure(launcher):
            with running(launcher, 1, str(script)) as run:
                return (run.moment("began") - run.began) * 1000

        auto, cold, theirs = paired(measure, repeats, ("ddplaunch", "ddplaunch --start cold", "torchrun"))
    show("command to the end of the local imports", auto, theirs, unit="ms", digits=0)
    show("  of that, planning", auto - cold, unit="ms", digits=0)


def _take_turns(launchers, shape):
    """What each launcher adds to an update, in microseconds, over the first."""
    with taking_turns(launchers, "checks.py", shape, stdout=subprocess.PIPE) as runs:
        theirs, *ours = (json.loads(run.process.communicate()[0]) for run in runs)
    assert {result["weights"] for result in ours} == {theirs["weights"]}, "the weights differ"
    return [statistics.median(map(operator.sub, result["blocks"], theirs["blocks"])) for result in ours]


def checks(repeats):
    """What the hooks add to an update, in five shapes of loop. BASELINE=COMMIT measures that commit beside this one."""
    with tempfile.TemporaryDirectory() as earlier:
        launchers = ["torchrun --standalone", "ddplaunch"]
        if commit := os.environ.get("BASELINE"):
            archive = subprocess.check_output(["git", "archive", commit, "ddplaunch"])
            subprocess.run(["tar", "-xC", earlier], input=archive, check=True)
            launchers.append(f"env PYTHONPATH={earlier} {sys.executable} -m ddplaunch")
        for shape in ("DDP", "accumulation", "two optimizers", "FSDP2", "100 tensors"):
            rounds = [_take_turns(launchers, shape) for _ in range(repeats)]
            for name, costs in zip((shape, f"  at {commit}"), zip(*rounds, strict=True), strict=False):
                show(
                    f"{name} ({', '.join(f'{cost:.0f}' for cost in costs)})",
                    statistics.median(costs),
                    unit="us",
                    digits=0,
                )


def nan(repeats):
    """A step's time with --trace-nan and with detect_anomaly, and whether the default keeps activations alive."""
    for model in ("small", "transformer", "convolutions"):
        ways = {
            "torchrun": ("torchrun", ""),
            "default": ("ddplaunch", ""),
            "--trace-nan": ("ddplaunch --trace-nan", ""),
        }
        ways["detect_anomaly"] = "torchrun", "anomaly"

        def measure(way, model=model, ways=ways):
            options = {"stdout": subprocess.PIPE, "env": {"OMP_NUM_THREADS": "1"}}
            with running(ways[way][0], 1, "nan_cost.py", model, ways[way][1], **options) as run:
                return float(run.process.communicate()[0])

        times = paired(measure, repeats, list(ways))
        for way, taken in zip(ways, times, strict=True):
            show(f"{model}: {way} ({taken / times[0]:.2f} times)", taken, unit="ms")


def large_save(repeats):
    """torch.save of 2 GB over the file before it, with the look at the weights and the step after it."""

    def measure(launcher):
        with running(launcher, 1, "large_save.py", stdout=subprocess.PIPE) as run:
            return float(run.process.communicate()[0])

    show("a save of 2 GB, and a step", *paired(measure, repeats))


def shares(repeats):
    """The split of the time for a small GPT-2 with a slow loader, beside torch.profiler's for the same steps."""
    with running("ddplaunch --report report.json", 2, "profiled.py", stdout=subprocess.PIPE) as run:
        theirs = json.loads(run.process.communicate()[0])
        ours = json.loads((run.folder / "report.json").read_text())["time"]["ranks"][0]["shares"]
    for use, share in theirs.items():
        show(f"{use} (torch.profiler: {share:.1%})", ours[use] * 100, unit="%", digits=1)


def long_run(repeats):
    """The launcher's and the rank's resident memory over a million steps."""
    with running("ddplaunch", 1, "million.py") as run:
        for steps in (100_000, 1_000_000):
            run.moment(f"reached.{steps}")
            launcher = psutil.Process(run.process.pid)
            rank = psutil.Process(int((run.folder / "pid").read_text()))
            for name, process in (("launcher", launcher), ("rank", rank)):
                show(f"{name} after {steps:,} steps", process.memory_info().rss / 2**20, unit="MB", digits=1)


def leaks(repeats):
    """What the long-lived processes hold after 10 and after 100 restarts of 8 ranks."""
    with running("ddplaunch", 8, "--max-restarts", "100", "ddp.py", "crash") as run:
        (run.folder / "hold.10").touch()
        for attempt in (10, 100):
            run.moment(f"step.{attempt}.*", 8)
            own = _launcher_processes(run)
            own += [process for process in descendants.alive() if process.name() == "ddp-template"]
            show(f"after {attempt} restarts: processes", len(descendants.alive()), unit="", digits=0)
            show("  descriptors of supervisor, keeper and template", sum(p.num_fds() for p in own), unit="", digits=0)
            show("  their resident memory", sum(p.memory_info().rss for p in own) / MB, unit="MB", digits=1)
            (run.folder / f"hold.{attempt}").unlink(missing_ok=True)
