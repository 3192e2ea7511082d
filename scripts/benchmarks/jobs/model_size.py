"""Prints the watchers' microseconds in a step, for so many parameters and an optimizer `kept` or made `anew`."""

import statistics
import sys
import time

import torch

parameters = [torch.nn.Parameter(torch.ones(1000)) for _ in range(int(sys.argv[1]))]
optimizer = torch.optim.SGD(parameters, lr=0.01)
link, spent, times = sys.modules["_ddplaunch.probe.bootstrap"].probe.connection, [], []


def note_time_in_hooks(frame, event, _):
    if frame.f_code is link.safely.__code__ and event in ("call", "return"):
        spent.append(time.perf_counter() * (1 if event == "return" else -1))


for _ in range(200):
    spent.clear()
    sys.setprofile(note_time_in_hooks)
    if sys.argv[2] == "anew":
        optimizer = torch.optim.SGD(parameters, lr=0.01)
    parameters[0].sum().backward()
    sys.setprofile(None)
    times.append(sum(spent))
print(statistics.median(times) * 1e6)
