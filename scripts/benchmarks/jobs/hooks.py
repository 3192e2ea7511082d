"""Prints what the probe's hooks add to a step, in microseconds, by taking them off for every other step."""

import statistics
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batch, compute, times = torch.randn(4, 8), float(sys.argv[1]), {True: [], False: []}
backward, forward = torch.autograd._engine_run_backward, dist.Reducer.prepare_for_forward
for hooked in [False, True] * (250 if compute else 5000):
    torch.autograd._engine_run_backward = backward if hooked else backward.__wrapped__
    dist.Reducer.prepare_for_forward = forward if hooked else forward.__wrapped__
    began = time.perf_counter()
    while time.perf_counter() < began + compute:
        pass
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    times[hooked].append(time.perf_counter() - began)
print((statistics.median(times[True]) - statistics.median(times[False])) * 1e6)
