"""Prints the median milliseconds of a DDP step. It fails if an activation or a batch outlives its step."""

import statistics
import sys
import time
import weakref

import torch
from torch import nn

MODELS = {
    "small": lambda: (nn.Sequential(*(part for _ in range(8) for part in (nn.Linear(32, 32), nn.ReLU()))), [32]),
    "transformer": lambda: (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), 4),
        [32, 128],
    ),
    "convolutions": lambda: (
        nn.Sequential(*(part for _ in range(8) for part in (nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU()))),
        [16, 32, 32],
    ),
}
torch.distributed.init_process_group("gloo")
torch.autograd.set_detect_anomaly(sys.argv[2] == "anomaly")
network, shape = MODELS[sys.argv[1]]()
model = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def step(batch):
    output = model(batch)
    optimizer.zero_grad()
    output.square().mean().backward()
    optimizer.step()
    return weakref.ref(batch), weakref.ref(output)


batches, times = iter(torch.utils.data.DataLoader([torch.randn(shape)] * 10**5, 8)), []
while sum(times) < 3:
    began = time.perf_counter()
    used = step(next(batches))
    times.append(time.perf_counter() - began)
    assert all(reference() is None for reference in used)
print(statistics.median(times) * 1000)
