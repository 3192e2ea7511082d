"""On NaN it dumps the weights for inspection, deletes the dump, rolls back to its checkpoint and lowers the rate."""

# ranks: 1
import os
import sys

import torch

torch.manual_seed(0)
model, x, y = torch.nn.Linear(4, 1), torch.randn(16, 4), torch.randn(16, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e6)
torch.save(model.state_dict(), "last.pt")
for epoch in range(4):
    for _ in range(20):
        optimizer.zero_grad()
        loss = (model(x) - y).square().mean()
        loss.backward()
        optimizer.step()
    if loss.isfinite():
        torch.save(model.state_dict(), "last.tmp")
        os.replace("last.tmp", "last.pt")
    else:
        torch.save(model.state_dict(), "debug.pt")
        os.remove("debug.pt")
        model.load_state_dict(torch.load("last.pt"))
        optimizer.param_groups[0]["lr"] /= 4000
    sys.stdout.write(f"epoch {epoch} loss {loss.item():.3f}\n")
os.remove("last.pt")
