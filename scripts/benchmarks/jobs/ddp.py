"""A small DDP job that notes when it takes its first step. The argument says what it does next."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, attempt = dist.get_rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def step():
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()


step()
Path(f"step.{attempt}.{rank}").write_text(str(time.monotonic()))
dist.barrier()
if sys.argv[1] == "rest" or attempt == int(os.environ["TORCHELASTIC_MAX_RESTARTS"]) > 0:
    time.sleep(1000)
while sys.argv[1] == "crash":
    if rank == 1:
        while Path(f"hold.{attempt}").exists():
            time.sleep(0.01)
        Path(f"crash.{attempt}").write_text(str(time.monotonic()))
        raise RuntimeError("on purpose")
    step()
