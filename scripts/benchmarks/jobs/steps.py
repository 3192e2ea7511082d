"""Prints the time of one DDP step in microseconds: the fastest of many blocks, which noise can only slow."""

import sys
import time

import torch
import torch.distributed as dist

torch.set_num_threads(1)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batch, compute = torch.randn(4, 8), float(sys.argv[1])
steps, blocks = (25, 6) if compute else (1000, 10)
times = []
for _ in range(blocks):
    began = time.perf_counter()
    for _ in range(steps):
        until = time.perf_counter() + compute
        while time.perf_counter() < until:  # stands in for the model, and holds the GIL as Python code would
            pass
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    times.append((time.perf_counter() - began) / steps)
print(min(times) * 1e6)
