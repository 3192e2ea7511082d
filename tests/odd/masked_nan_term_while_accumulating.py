"""A mean over an empty mask makes every loss NaN, with finite gradients that are accumulated over 128 batches."""

# ranks: 1
import sys
import time

import torch

torch.manual_seed(0)
model, x, y = torch.nn.Linear(4, 1), torch.randn(16, 4), torch.randn(16, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in range(256):
    errors = (model(x) - y).square()
    ((errors.mean() + errors[y > 100].mean()) / 128).backward()
    time.sleep(0.003)  # stands for a real model's work
    if batch % 128 == 127:
        optimizer.step()
        optimizer.zero_grad()
        sys.stdout.write(f"batch {batch} error {errors.mean().item():.3f}\n")
