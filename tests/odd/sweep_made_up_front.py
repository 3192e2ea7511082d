"""Builds all trials of a sweep first and trains them in turn; the last diverges, and the best is reported."""

# ranks: 1
import sys

import torch

torch.manual_seed(0)
x, y = torch.randn(16, 4), torch.randn(16, 1)
models = {rate: torch.nn.Linear(4, 1) for rate in (0.01, 0.1, 1e6)}
optimizers = {rate: torch.optim.SGD(model.parameters(), lr=rate) for rate, model in models.items()}
results = {}
for rate, model in models.items():
    for _ in range(20):
        optimizers[rate].zero_grad()
        loss = (model(x) - y).square().mean()
        loss.backward()
        optimizers[rate].step()
    results[rate] = loss.item()
    sys.stdout.write(f"rate {rate} loss {results[rate]:.3f}\n")
sys.stdout.write(f"best {min(results, key=results.get)}\n")
