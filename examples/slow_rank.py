"""Rank 1 reads from a slow disk, and rank 0 waits for it. The argument is the number of steps."""

import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Images(Dataset):
    def __len__(self):
        return 2 * 8 * int(sys.argv[1])

    def __getitem__(self, index):
        time.sleep(0.01 if dist.get_rank() == 1 else 0)  # reading the file
        return torch.randn(1024)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for batch in DataLoader(images := Images(), batch_size=8, sampler=DistributedSampler(images)):
    loss = model(batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
