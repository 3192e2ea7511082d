"""A million backward passes, with a loader and an update for every tenth."""

import os
import time
from pathlib import Path

import torch

weight = torch.nn.Parameter(torch.ones(()))
optimizer = torch.optim.SGD([weight], lr=0.01)
Path("pid").write_text(str(os.getpid()))
for update, _ in enumerate(torch.utils.data.DataLoader(range(100_000), collate_fn=torch.FloatTensor), 1):
    for _ in range(10):
        (weight * 1).backward()
    optimizer.step()
    optimizer.zero_grad()
    if update in (10_000, 100_000):
        Path(f"reached.{update * 10}").write_text(str(time.monotonic()))
time.sleep(60)
