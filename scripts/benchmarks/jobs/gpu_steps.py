"""Times blocks of DDP steps on a GPU, each when a byte comes through the first pipe. Prints microseconds a step."""

import json
import os
import sys
import time

import torch
from torch import nn

# Width, layers, rows of a batch, and whether the script reads each loss, so that the GPU waits for the host.
SHAPES = {
    "an empty step": (64, 1, 8, False),
    "large layers": (4096, 8, 14336, False),
    "large layers, loss.item() in each step": (4096, 8, 14336, True),
    "160 small layers, bound by the host": (64, 160, 8, False),
}

os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:4])  # the same cores for both, since cores differ
torch.distributed.init_process_group("nccl")
own_turn, other_turn = (open(path, "r+b", buffering=0) for path in sys.argv[2:])  # noqa: SIM115
times = {name: [] for name in SHAPES}
for name, (width, layers, rows, reads_loss) in SHAPES.items():
    options = {"device": "cuda", "dtype": torch.bfloat16}
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*(nn.Linear(width, width, **options) for _ in range(layers)))
    )
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.001), torch.randn(rows, width, **options)
    steps = 200 if layers == 1 else 10
    for _ in range(int(sys.argv[1])):
        own_turn.read(1)
        began = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            if reads_loss:
                loss.item()
        torch.cuda.synchronize()
        times[name].append((time.perf_counter() - began) / steps * 1e6)
        other_turn.write(b".")
print(json.dumps(times))
torch.distributed.destroy_process_group()
