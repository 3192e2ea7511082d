"""Kills or freezes one process of a job at a random moment, restarts included, and checks that the job ends whole."""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import descendants
import psutil

JOB = """
import os, signal, sys, time
{imports}
if os.fork() == 0:  # a helper that leaves the session, and cannot be asked to go
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.fork() == 0:
        open("/proc/self/comm", "w").write("helper")
        time.sleep(1000)
    os._exit(0)
if "deaf" in sys.argv:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
{work}
if "fails" in sys.argv:
    sys.exit(3) if os.environ["RANK"] == "1" else time.sleep(1000)
"""
# Imports, work, and the share of rounds.
KINDS = {
    "cold": ("", "time.sleep(0.15)", 6),
    "warm": ("import numpy", "time.sleep(0.15)", 6),
    "gloo": (
        "import torch.distributed as d",
        "d.init_process_group('gloo', timeout=__import__('datetime').timedelta(seconds=8)); d.barrier()",
        1,
    ),
}
ROLES = {"ddp-keeper": "keeper", "ddp-template": "template", "ddp-store": "store", "helper": "helper"}
LIMIT = 60


def start(folder, kind, manner):
    flags = ["--nproc", "3", "--max-restarts", "1" if "restarts" in manner else "0"]
    flags += ["--shutdown-timeout", "0.1"] if "deaf" in manner else []
    environment = os.environ | {"XDG_STATE_HOME": str(folder), "TMPDIR": str(folder)}
    with open(folder / "output", "wb") as output:
        command = ["ddplaunch", *flags, str(folder / f"{kind}.py"), *manner]
        return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)


def pick_victim(chance, launcher):
    by_role = {}
    for process in descendants.alive():
        with contextlib.suppress(psutil.Error):
            role = "supervisor" if process.pid == launcher.pid else ROLES.get(process.name(), "rank")
            by_role.setdefault(role, []).append(process)
    role = chance.choice(sorted(by_role)) if by_role else "nobody"
    return role, chance.choice(by_role.get(role, [None]))


def play(chance, folder, lengths):
    """The role that was hit, and what went wrong."""
    (kind,) = chance.choices(list(KINDS), [share for _, _, share in KINDS.values()])
    manner = [word for word in ("deaf", "fails", "restarts") if chance.random() < 0.5]
    signum = chance.choice([signal.SIGKILL] * 3 + [signal.SIGTERM])
    if kind not in lengths:
        began = time.monotonic()
        start(folder, kind, ["fails", "deaf", "restarts"]).wait()
        lengths[kind] = time.monotonic() - began
    launcher = start(folder, kind, manner)
    time.sleep(chance.random() ** 0.7 * lengths[kind])
    role, victim = pick_victim(chance, launcher)
    if role in ("supervisor", "keeper", "template") and chance.random() < 0.25:
        signum = signal.SIGSTOP
    if victim:
        with contextlib.suppress(psutil.Error):
            victim.send_signal(signum)
            if (role, signum) == ("supervisor", signal.SIGSTOP):  # nobody else would continue it
                time.sleep(0.5)
                victim.resume()
    ended = descendants.wait_until(lambda: launcher.poll() is not None, LIMIT)
    clean = ended and descendants.wait_until(lambda: not descendants.alive(), 3 if role == "supervisor" else 0)
    output = (folder / "output").read_text(errors="replace")
    problem = "hang" if not ended else "survivors" if not clean else ""
    if not problem and "/ddplaunch/" in output and "Traceback" in output:
        problem = "our traceback"
    if problem:
        problem += f": {kind} {manner}, {signal.Signals(signum).name} to {role}, left {descendants.alive()}\n{output}"
    descendants.kill_all()
    return role, problem


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    hits, failures, lengths = Counter(), 0, {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for kind, (imports, work, _) in KINDS.items():
            (folder / f"{kind}.py").write_text(JOB.format(imports=imports, work=work))
        for number in range(args.rounds):
            role, problem = play(random.Random(f"{args.seed} {number}"), folder, lengths)
            hits[role] += 1
            if problem:
                failures += 1
                print(f"round {number}: {problem}", flush=True)
    print(f"{args.rounds - failures} of {args.rounds} rounds clean; hit: {dict(hits.most_common())}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
