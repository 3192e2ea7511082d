"""Adapts a copy of the model with a new optimizer in each step, and drops the copies that diverge."""

# ranks: 1
import copy
import sys

import torch

torch.manual_seed(0)
model, x, y = torch.nn.Linear(4, 1), torch.randn(16, 4), torch.randn(16, 1)
kept = 0
for task in range(60):
    adapted = copy.deepcopy(model)
    optimizer = torch.optim.SGD(adapted.parameters(), lr=1e20 if task % 3 == 2 else 0.02)
    for _ in range(8):
        optimizer.zero_grad()
        loss = (adapted(x) - y).square().mean()
        loss.backward()
        optimizer.step()
    if loss.isfinite():
        model.load_state_dict(adapted.state_dict())
        kept += 1
sys.stdout.write(f"kept {kept} loss {(model(x) - y).square().mean().item():.3f}\n")
