"""Each trial of a sweep saves to one scratch file, which is promoted if it is the best; one trial diverges."""

# ranks: 1
import os
import shutil
import sys

import torch

torch.manual_seed(0)
x, y, best = torch.randn(16, 4), torch.randn(16, 1), float("inf")
for rate in (0.01, 1e6, 0.1):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for _ in range(15):
        optimizer.zero_grad()
        loss = (model(x) - y).square().mean()
        loss.backward()
        optimizer.step()
    torch.save(model.state_dict(), "trial.pt")
    if loss.item() < best:
        best = loss.item()
        shutil.copy("trial.pt", "best.pt")
    sys.stdout.write(f"rate {rate} loss {loss.item():.3f} best {best:.3f}\n")
os.remove("trial.pt")
os.remove("best.pt")
