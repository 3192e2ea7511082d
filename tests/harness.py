"""Starts real launchers, and finds every process that came of them."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap
import time
import uuid
from importlib.metadata import version
from pathlib import Path
from typing import ClassVar

import psutil
import pytest
from fork_server import client as fork_server

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
DDPLAUNCH, TORCHRUN = (shutil.which(name, path=f"{BIN}:{os.environ['PATH']}") for name in ("ddplaunch", "torchrun"))
DDPLAUNCH = os.environ.get("TEST_DDPLAUNCH", DDPLAUNCH)
LIMIT = int(os.environ.get("TEST_JOB_LIMIT", 240))
IMPORTS_TORCH = re.compile(r"^import (\w+, )*torch\b", re.MULTILINE)
NOT_FORKED = re.compile(r"--(smoke|check|cpu|start|dry-run|no-python|probe)\b|^\w+ ")  # or a command comes first

PLAIN = """\
import os, signal, sys, time
RANK = int(os.environ["RANK"])
def ready():
    open(f"ready{RANK}", "w").close()
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""
DDP = f"""\
import torch, torch._dynamo, torch.distributed as dist  # each rank would import the compiler for its optimizer
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
{PLAIN}
dist.init_process_group("gloo")
torch.manual_seed(RANK)
model = DDP(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
def loss_of(scale=1.0):
    return model(torch.randn(2, 4)).square().mean() * scale
def update(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def until(condition, limit=LIMIT):
    deadline = time.monotonic() + limit
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting for {condition.__code__}"
        time.sleep(0.02)
    return result


def free_port():
    """Below the range that the kernel hands out, and in a block of this worker's own, so that nobody takes it."""
    block = 30000 + 300 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 8)
    for port in sorted(range(block, block + 300), key=lambda _: os.urandom(2)):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port))
            return port
    raise AssertionError("no free port")


class Job:
    def __init__(self, lab, words, launcher=(DDPLAUNCH,), env=None, **options):
        self.lab = lab
        name = f"job{len(lab.jobs)}"
        self._paths = [lab.folder / f"{name}.{kind}" for kind in ("out", "err", "json")]
        with open(self._paths[0], "wb") as out, open(self._paths[1], "wb") as err:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, "start_new_session": True}
            environment = lab.env | {"DDPLAUNCH_REPORT": str(self._paths[2])} | (env or {})
            words = list(map(str, words))
            if tuple(launcher) == (DDPLAUNCH,) and not options and (server := lab.server_for(words, environment)):
                self.process = server.start(words, lab.folder, environment, out, err)
            else:
                options = {"cwd": lab.folder} | defaults | options
                self.process = subprocess.Popen([*launcher, *words], env=environment, **options)
        lab.jobs.append(self)

    def wait(self):
        self.code = self.process.wait(LIMIT)
        return self

    @property
    def out(self):
        return self._paths[0].read_text(errors="replace")

    @property
    def err(self):
        return self._paths[1].read_text(errors="replace")

    @property
    def report(self):
        return json.loads(self._paths[2].read_text())

    @property
    def verdict(self):
        return self.report["verdict"]

    @property
    def screen(self):
        """The closing report, with its line wrapping undone."""
        return " ".join(self.err[list(re.finditer(r"ddplaunch: \w+ after", self.err))[-1].start() :].split())

    def expect(self, kind, ranks=None, *says, code=None):
        self.wait()
        assert self.verdict["kind"] == kind, self.err
        assert ranks is None or self.verdict["ranks"] == ranks, self.err
        expected = {"ok": 0, "nan": 65, "node_lost": 69, "desync": 70, "hang": 124}.get(kind, code)
        assert self.code == self.report["exit_code"] and expected in (None, self.code), self.err
        for text in says:
            assert text in self.screen, self.err
        assert "part of the probe is off" not in self.err, self.err
        return self

    def tree(self):
        top = psutil.Process(self.process.pid)
        return [top, *top.children(recursive=True)]

    def named(self, name):
        return next(process for process in self.tree() if process.name() == name)


class Lab:
    """A folder to run jobs in. A test process has one at a time. With `may_fork`, all must be at the same path."""

    _mark = uuid.uuid4().hex
    _servers: ClassVar = {}

    def __init__(self, folder, may_fork=False):
        self.folder, self.jobs, self._may_fork = folder, [], may_fork
        foreign = (
            "PET_",
            "GITHUB_",
            "SLURM_",
            "NCCL_",
            "CUDA_",
            "OMP_",
            "PYTHONUNBUFFERED",
            "NO_COLOR",
            "VIRTUAL_ENV",
            "COLUMNS",
            "LINES",
        )
        self.env = {key: value for key, value in os.environ.items() if not key.startswith(foreign)}
        self.env |= {"TEST_MARK": self._mark, "XDG_STATE_HOME": str(folder / "state"), "GLOO_SOCKET_IFNAME": "lo"}
        self.env["RES_OPTIONS"] = "attempts:0"  # torch's store asks DNS for the name of each loopback caller
        self.env["PATH"] = f"{BIN}{os.pathsep}{self.env['PATH']}"

    def server_for(self, words, env):
        """Return the fork server for a job that would begin by importing torch for a warm start, or else None."""
        script = self.folder / fork_server.SCRIPT
        if not (self._may_fork and script.name in words and script.is_file()) or NOT_FORKED.search(" ".join(words)):
            return None
        early, usual = (
            {key: of[key] for key in of if key.startswith(fork_server.READ_AT_IMPORT)} for of in (env, self.env)
        )
        if early != usual or "DDPLAUNCH_START" in env or not IMPORTS_TORCH.search(script.read_text()):
            return None
        key = tuple(sorted(early.items()))
        if key not in self._servers:
            self._servers[key] = fork_server.ForkServer(self.folder, self.env)
        return self._servers[key]

    def write(self, code, name="train.py", preamble=""):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(preamble + textwrap.dedent(code).lstrip("\n"))
        return name

    def line(self, text, name="train.py"):
        """ "train.py:N" for the line that holds `text`."""
        lines = (self.folder / name).read_text().splitlines()
        return f"{name}:{next(number for number, line in enumerate(lines, 1) if text in line)}"

    def start(self, *words, **options):
        return Job(self, words, **options)

    def run(self, *words, **options):
        return self.start(*words, **options).wait()

    def plain(self, code, *flags, n=2, **options):
        return self.start("--nproc", n, *flags, self.write(code, preamble=PLAIN), **options)

    def ddp(self, code, *flags, n=2, **options):
        return self.start("--nproc", n, *flags, self.write(code, preamble=DDP), **options)

    def await_ready(self, n=2):
        def are_ready():
            is_ready = all((self.folder / f"ready{rank}").exists() for rank in range(n))
            assert is_ready or any(job.process.poll() is None for job in self.jobs), self.jobs[-1].err
            return is_ready

        until(are_ready)

    def touch(self, name):
        (self.folder / name).touch()

    def read(self, name):
        return (self.folder / name).read_text()

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self._mark and process.name() != fork_server.NAME:
                    found.append(process)
        return found

    def kill_all(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for job in self.jobs:
            job.process.wait()


has_nccl2 = tuple(map(int, version("torch").split(".")[:2])) >= (2, 15)  # and "nccl" means that backend
needs_nccl2 = pytest.mark.skipif(not has_nccl2, reason="this torch's NCCL backend is ProcessGroupNCCL")
needs_recorder = pytest.mark.skipif(version("torch").startswith("2.4."), reason="no flight recorder for gloo")
needs_py_spy = pytest.mark.skipif(not (BIN / "py-spy").exists(), reason="needs the py-spy extra")
needs_recent_torch = pytest.mark.skipif(
    version("torch").startswith("2.4."), reason="no FSDP2, and no way to tell a packed saved tensor"
)
