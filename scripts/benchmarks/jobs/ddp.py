"""A small DDP job that notes when it takes its first step. The argument says what it does next."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

device = os.environ.get("DEVICE", "cpu")
if device == "cuda":
    torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
    if int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count():  # NCCL shares a GPU only between "hosts"
        os.environ.update(NCCL_HOSTID=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
dist.init_process_group("nccl" if device == "cuda" else "gloo")
rank, attempt = dist.get_rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1, device=device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def step():
    optimizer.zero_grad()
    model(torch.randn(4, 8, device=device)).square().mean().backward()
    optimizer.step()


step()
model.module.bias.item()  # waits for a GPU
Path(f"step.{attempt}.{rank}").write_text(str(time.monotonic()))
dist.barrier()
if sys.argv[1] == "leave":
    dist.destroy_process_group()
    Path(f"left.{rank}").write_text(str(time.monotonic()))
if sys.argv[1] == "rest" or attempt == int(os.environ["TORCHELASTIC_MAX_RESTARTS"]) > 0:
    time.sleep(1000)
while sys.argv[1] == "crash":
    if rank == 1:
        while Path(f"hold.{attempt}").exists():
            time.sleep(0.01)
        Path(f"crash.{attempt}").write_text(str(time.monotonic()))
        raise RuntimeError("on purpose")
    step()
