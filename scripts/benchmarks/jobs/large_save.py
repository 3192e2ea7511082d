"""Prints the median seconds of a save of 2 GB over the last one, together with the small step that follows it."""

import statistics
import time

import torch

model = torch.nn.Linear(4, 1)
model.large = torch.nn.Parameter(torch.ones(500_000_000))  # it gets no gradient, but is looked at in each save
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
times = []
for _ in range(6):
    began = time.perf_counter()
    torch.save(model.state_dict(), "last.pt")
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    times.append(time.perf_counter() - began)
print(statistics.median(times[1:]))
