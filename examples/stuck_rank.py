"""One rank waits for a lock that nobody releases, and the other waits for that rank's gradients."""

import threading

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
cache_lock = threading.Lock()


def load_batch(step):
    if dist.get_rank() == 1 and step >= 40:
        cache_lock.acquire()
    return torch.randn(32, 8)


for step in range(100):
    loss = model(load_batch(step)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
