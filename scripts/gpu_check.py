"""Runs each GPU behaviour for real, and says which passed, which failed and which had to be skipped."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ddplaunch.gpu import nvml

JOB = str(Path(__file__).with_name("gpu_check_job.py"))
OURS, THEIRS = [sys.executable, "-m", "ddplaunch"], [sys.executable, "-m", "torch.distributed.run"]


class Skipped(Exception):
    pass


class Checks:
    def __init__(self, kind, gpus, folder):
        self.kind, self.gpus, self.folder = kind, gpus, Path(folder)
        self.ranks = max(gpus, 2)

    def run(self, task, *flags, ranks=None, launcher=OURS, expect="ok"):
        report = self.folder / "report.json"
        environment = os.environ | {"DDPLAUNCH_REPORT": str(report), "XDG_STATE_HOME": str(self.folder)}
        command = [*launcher, "--nproc-per-node", str(ranks or self.ranks), *flags, JOB, self.kind, task]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
        if launcher is THEIRS:
            assert done.returncode == 0, done.stderr[-2000:]
            return done.stdout
        self.report = json.loads(report.read_text())
        assert self.report["verdict"]["kind"] == expect and "probe is off" not in done.stderr, done.stderr[-2000:]
        assert expect == "ok" or self.report["verdict"]["ranks"] == [self.ranks - 1], done.stderr[-2000:]
        return done.stdout

    def need(self, gpus):
        if self.gpus < gpus:
            raise Skipped(f"needs {gpus} GPU{'s' * (gpus > 1)}")

    def need_peers(self):
        if self.ranks < 2:
            raise Skipped("two NCCL ranks would not share the one GPU")

    def two_ranks(self):
        """Two or more ranks form a group"""
        try:
            self.run("train", "--hang-timeout", "45", launcher=OURS)
        except AssertionError:
            if self.gpus != 1:
                raise
            self.ranks = 1
            self.need_peers()

    def warm(self):
        """Warm start, with random numbers of each rank's own"""
        assert len(set(self.run("random", ranks=2).splitlines())) == 2
        assert self.report["start"]["mode"] == "warm", self.report["start"]
        return f"preloaded {self.report['start']['preloaded']} {self.report['start']['reason']}"

    def training(self):
        """Training gives torchrun's weights"""
        assert self.run("train") == self.run("train", launcher=THEIRS)

    def no_sync(self):
        """Reading the loss adds no synchronisation"""
        self.need(1)
        self.run("no-sync")

    def nan(self):
        """NaN is caught, or skipped"""
        self.run("nan", expect="nan")
        assert "step 20" in self.report["verdict"]["summary"], self.report["verdict"]
        self.run("skip", "--on-nan", "skip")
        assert self.report["dropped_steps"] == 1

    def desync(self):
        """A desync is proven and killed, and the memory comes back"""
        self.need_peers()
        before = [nvml.usage(gpu.uuid).used for gpu in nvml.gpus()]
        self.run("desync", expect="desync")
        after = [nvml.usage(gpu.uuid).used for gpu in nvml.gpus()]
        assert all(now < then + (200 << 20) for then, now in zip(before, after, strict=True)), (before, after)

    def hang(self):
        """A stuck rank is named"""
        self.run("hang", "--hang-timeout", "15", expect="hang")

    def graph(self):
        """A slow graph capture is left alone"""
        self.need(1)
        self.run("graph", ranks=1)

    def own_device(self):
        """--set-device, and the warning about GPU 0"""
        self.need(2)
        self.run("set-device", "--set-device")
        self.run("crowd")
        assert any("on GPU 0" in warning for warning in self.report["warnings"])

    def doctor(self):
        """The doctor"""
        done = subprocess.run([*OURS, "doctor"], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return "\n" + done.stdout

    def overhead(self):
        """The probe's cost"""
        ours, theirs = (float(self.run("time", ranks=1, launcher=launcher)) for launcher in (OURS, THEIRS))
        return f"{ours:.0f} us a step, and {theirs:.0f} under torchrun"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run the jobs on the CPU, to test this script itself")
    rehearse = parser.parse_args().rehearse
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    gpus = 0 if rehearse else int(subprocess.check_output(count))
    print(f"{gpus} GPUs", *{gpu.name for gpu in nvml.gpus()}, "(a rehearsal on the CPU)" * rehearse)
    states = []
    with tempfile.TemporaryDirectory() as folder:
        checks = Checks("cpu" if rehearse else "cuda", gpus, folder)
        for check in (function for function in vars(Checks).values() if callable(function) and function.__doc__):
            try:
                checks.need(0 if rehearse else 1)
                state, remark = "ok", check(checks) or ""
            except Skipped as why:
                state, remark = "skipped", why
            except (AssertionError, OSError, subprocess.TimeoutExpired) as failure:
                state, remark = "FAILED", f"\n{failure}"
            states.append(state)
            print(f"{state:8}{check.__doc__}{f': {remark}' if remark else ''}", flush=True)
    print(f"{states.count('ok')} passed, {states.count('FAILED')} failed, {states.count('skipped')} skipped")
    return "FAILED" in states


if __name__ == "__main__":
    sys.exit(main())
