"""These tests run on the machine's GPUs if it has any, and otherwise on the stand-in. STAND_IN=1 asks for the latter."""

import functools
import os
import subprocess
import sys

import pytest
import stand_in
from harness import PLAIN

ON_CUDA = f"""\
import torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
{PLAIN}
WORLD = int(os.environ["WORLD_SIZE"])
device = torch.device("cuda", RANK % torch.cuda.device_count())
if WORLD > torch.cuda.device_count():  # NCCL lets ranks share a GPU only if it takes them to be on different hosts
    os.environ.update(NCCL_HOSTID=f"host{{RANK}}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
def keep_gpu_busy(seconds):
    torch.cuda._sleep(int(seconds * float(os.environ.get("TEST_GPU_HZ", 1e9))))  # the stand-in's rate
"""
TRAINING = f"""import torch._dynamo  # or each rank would, for its optimizer
{ON_CUDA}
torch.cuda.set_device(device)
dist.init_process_group(os.environ.get("BACKEND", "nccl"), device_id=device if os.environ.get("EAGER") else None)
torch.manual_seed(RANK)
model = DDP(nn.Linear(4, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batch, ones = torch.randn(2, 4).to(device), torch.ones(8, device=device)
def loss_of(scale=1.0):
    return model(batch).square().mean() * scale
def update(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
def finish():
    dist.barrier(device_ids=[device.index])
    dist.destroy_process_group()
"""
# `_sleep` counts the GPU's cycles. The quickest of many tries is the one at full clock that shared the GPU with nobody.
MEASURE_CLOCK = """
import torch
def milliseconds():
    began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    began.record(), torch.cuda._sleep(2_000_000), ended.record(), ended.synchronize()
    return began.elapsed_time(ended)
print(2e9 / min(milliseconds() for _ in range(100)))
"""


@functools.cache
def gpu_hertz():
    return subprocess.check_output([sys.executable, "-c", MEASURE_CLOCK], text=True).strip()


@functools.cache
def real_gpus():
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return 0 if os.environ.get("STAND_IN") else int(subprocess.check_output(count))


class Machine:
    def __init__(self, lab, gpus, is_real):
        self.lab, self.gpus, self.is_real = lab, gpus, is_real

    def train(self, code, *flags, n=2, **options):
        """The script begins with a DDP model on NCCL."""
        return self.lab.start("--nproc-per-node", n, *flags, self.lab.write(code, preamble=TRAINING), **options)

    def bare(self, code, *flags, n=2, **options):
        """The script begins with nothing but its imports."""
        return self.lab.start("--nproc-per-node", n, *flags, self.lab.write(code, preamble=ON_CUDA), **options)

    def needs(self, gpus):
        if self.gpus < gpus:
            pytest.skip(f"needs {gpus} GPUs")

    def needs_a_real_one(self):
        if not self.is_real:
            pytest.skip("needs a real GPU")


@pytest.fixture
def cuda(lab, request):
    if real_gpus() and not request.node.get_closest_marker("stand_in"):
        lab.env |= {key: value for key, value in os.environ.items() if key.startswith(("CUDA_", "NCCL_"))}
        lab.env["TEST_GPU_HZ"] = gpu_hertz()
        return Machine(lab, real_gpus(), is_real=True)
    lab.env |= stand_in.variables(lab.folder / "machine")
    return Machine(lab, 4, is_real=False)
