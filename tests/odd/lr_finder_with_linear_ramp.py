"""A linear learning-rate finder runs its whole range, far into NaN, and then restores the weights and trains."""

# ranks: 1
import copy
import sys
import time

import torch

torch.manual_seed(0)
model, x, y = torch.nn.Linear(4, 1), torch.randn(16, 4), torch.randn(16, 1)
start = copy.deepcopy(model.state_dict())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def step(rate):
    optimizer.param_groups[0]["lr"] = rate
    optimizer.zero_grad()
    loss = (model(x) - y).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


losses = {}
for rate in torch.linspace(0.01, 40, 100).tolist():
    losses[rate] = step(rate)
    time.sleep(0.03)  # stands for a real model's work
model.load_state_dict(start)
best = min(losses, key=losses.get) / 10
sys.stdout.write(f"rate {best:.3f} loss {[step(best) for _ in range(20)][-1]:.3f}\n")
