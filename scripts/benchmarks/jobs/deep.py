"""A healthy trainer that saves after each epoch of 6 updates, and resumes. Its argument is its number of layers."""

import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

WIDTH = 224  # a layer has 50,400 parameters, in 2 tensors


class Network(torch.nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(depth))

    def forward(self, rows):
        for layer in self.layers:
            rows = rows + layer(rows).tanh() / len(self.layers)
        return rows


dist.init_process_group("gloo")
torch.manual_seed(0)
points = torch.randn(96, WIDTH)
sampler = DistributedSampler(points)
loader = DataLoader(points, batch_size=8, sampler=sampler)
network = Network(int(sys.argv[1]))
optimizer = torch.optim.AdamW(network.parameters())

first_epoch = 0
if os.path.exists("last.pt"):
    state = torch.load("last.pt")
    network.load_state_dict(state["network"])
    optimizer.load_state_dict(state["optimizer"])
    first_epoch = state["epoch"] + 1
model = torch.nn.parallel.DistributedDataParallel(network)

for epoch in range(first_epoch, 100):
    sampler.set_epoch(epoch)
    for rows in loader:
        optimizer.zero_grad()
        model(rows).square().mean().backward()
        optimizer.step()
    if dist.get_rank() == 0:
        torch.save({"network": network.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, "last.pt")
