"""Prints the microseconds that an empty DDP step takes on a GPU: the best of ten blocks."""

import time

import torch

torch.distributed.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 1).cuda())
optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(8, 64, device="cuda")
blocks = []
for _ in range(10):
    began = time.perf_counter()
    for _ in range(300):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    torch.cuda.synchronize()
    blocks.append((time.perf_counter() - began) / 300 * 1e6)
print(round(min(blocks)))
torch.distributed.destroy_process_group()
