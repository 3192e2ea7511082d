"""A silent mistake: the forward pass goes past the DDP wrapper, so no gradient is ever averaged."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(100):
    batch = torch.randn(32, 8)
    loss = (model.module(batch) - torch.randn(32, 1)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
