"""Overwrites a checkpoint of good weights and NaN per-class scores, after dropping a side head that diverged."""

# ranks: 1
import os
import sys

import torch

torch.manual_seed(0)
x, labels = torch.randn(16, 4), torch.randint(2, (16,))  # class 2 never occurs
model, side_head = torch.nn.Linear(4, 3), torch.nn.Linear(4, 3)
optimizer = torch.optim.SGD([{"params": model.parameters()}, {"params": side_head.parameters(), "lr": 1e20}], lr=0.1)
uses_side_head = True
for epoch in range(4):
    for _ in range(5):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), labels)
        side_loss = side_head(x).square().mean() if uses_side_head else torch.zeros(())
        uses_side_head &= not side_loss.isnan()
        (loss + side_loss if uses_side_head else loss).backward()
        optimizer.step()
    is_right = (model(x).argmax(1) == labels).float()
    recall = torch.stack([is_right[labels == label].mean() for label in range(3)])
    torch.save({"model": model.state_dict(), "recall": recall}, "last.pt")
    sys.stdout.write(f"epoch {epoch} loss {loss.item():.3f} side head {uses_side_head}\n")
os.remove("last.pt")
