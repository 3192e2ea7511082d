"""Runs independent trials side by side as workers of torch.multiprocessing; one diverges and one raises."""

# ranks: 1
import sys
import time

import torch
import torch.multiprocessing as mp


def trial(_, rate):
    if rate < 0:
        raise ValueError("bad rate")
    torch.manual_seed(0)
    model, x, y = torch.nn.Linear(4, 1), torch.randn(16, 4), torch.randn(16, 1)
    for _ in range(150):
        model.zero_grad()
        loss = (model(x) - y).square().mean()
        loss.backward()
        for parameter in model.parameters():
            parameter.data -= rate * parameter.grad
        time.sleep(0.005)  # stands for a real model's work
    sys.stdout.write(f"rate {rate} loss {loss.item():.3f}\n")


if __name__ == "__main__":
    trials = {rate: mp.start_processes(trial, [rate], join=False, start_method="fork") for rate in (-1, 0.1, 1e6)}
    for rate, context in trials.items():
        try:
            while not context.join():
                pass
        except mp.ProcessRaisedException:
            sys.stdout.write(f"rate {rate} was refused\n")
