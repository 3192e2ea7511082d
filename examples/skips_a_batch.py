"""A common bug: one rank skips a batch whose loss is NaN, and the others wait for its gradients for ever."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step in range(500):
    batch = torch.randn(32, 8)
    if (dist.get_rank(), step) == (1, 123):
        batch[0, 0] = torch.nan  # a corrupt sample
    loss = model(batch).square().mean()
    if not loss.isfinite():
        continue
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

dist.barrier()
dist.destroy_process_group()
