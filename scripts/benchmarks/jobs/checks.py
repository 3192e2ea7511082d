"""Prints the main thread's processor time for each block of updates, and a hash of the weights.

Copies of this job under different launchers take turns on one core, block by block, so that drift hits them alike.
Its arguments are the shape of the loop, the pipe on which it waits for its turn, and that of the next copy.
"""

import hashlib
import json
import os
import sys
import time

import torch
from torch.distributed.fsdp import fully_shard

SHAPE, OWN_TURN, NEXT_TURN = sys.argv[1], os.open(sys.argv[2], os.O_RDWR), os.open(sys.argv[3], os.O_RDWR)
BLOCKS, UPDATES = 80, 20
PASSES, OPTIMIZERS = 2 if SHAPE == "accumulation" else 1, 2 if SHAPE == "two optimizers" else 1
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Wide(torch.nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.parts = torch.nn.ParameterList(torch.randn(64) for _ in range(tensors))

    def forward(self, x):
        return (torch.stack(list(self.parts.parameters())) * x.mean(0)).square().mean()


def update():
    ballast.add_(1)  # a real step pushes the probe out of the processor's caches
    began = time.thread_time()
    for _ in range(PASSES):
        model(next(batches)[0].to(DEVICE, non_blocking=True)).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return time.thread_time() - began


os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
torch.manual_seed(0)
torch.distributed.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
model = Wide(100 if SHAPE == "100 tensors" else 2).to(DEVICE)
model = fully_shard(model) if SHAPE == "FSDP2" else torch.nn.parallel.DistributedDataParallel(model)
optimizers = [torch.optim.SGD(list(model.parameters())[at::OPTIMIZERS], lr=0.01) for at in range(OPTIMIZERS)]
data = torch.utils.data.TensorDataset(torch.randn(BLOCKS * UPDATES * PASSES * 2, 64))
batches = iter(torch.utils.data.DataLoader(data, 2, sampler=torch.utils.data.DistributedSampler(data)))
ballast, blocks = torch.zeros(1 << 20), []
for _ in range(BLOCKS):
    os.read(OWN_TURN, 1)
    blocks.append(sum(update() for _ in range(UPDATES)) / UPDATES * 1e6)
    os.write(NEXT_TURN, b".")
weights = b"".join(
    getattr(weight, "_local_tensor", weight).detach().cpu().numpy().tobytes() for weight in model.parameters()
)
print(json.dumps({"blocks": blocks, "weights": hashlib.sha256(weights).hexdigest()}))
