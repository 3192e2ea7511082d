"""Trains a small GPT-2 under torch.profiler, and prints rank 0's shares of the time by the profiler's events."""

import json
import time

import torch
import transformers
from torch.profiler import profile, record_function


class Tokens(torch.utils.data.Dataset):
    def __len__(self):
        return 10**5

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.randint(5000, (64,))


def step():
    with record_function("whole"):
        ids = next(batches)
        loss = model(input_ids=ids, labels=ids).loss
        with record_function("backward"):
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with record_function("logging"):
            time.sleep(0.03)


def milliseconds(prefix):
    return sum(event.time_range.elapsed_us() for event in events if event.name.startswith(prefix)) / 1000


torch.distributed.init_process_group("gloo")
config = transformers.GPT2Config(n_layer=4, n_embd=128, n_head=4, vocab_size=5000)
model = torch.nn.parallel.DistributedDataParallel(transformers.GPT2LMHeadModel(config))
optimizer, batches = torch.optim.AdamW(model.parameters()), iter(torch.utils.data.DataLoader(Tokens(), 4))
with profile() as profiler:
    for _ in range(60):
        step()

if torch.distributed.get_rank() == 0:
    start = sorted(event.time_range.start for event in profiler.events() if event.name == "whole")[2]
    events = [event for event in profiler.events() if event.time_range.start >= start]
    ends = [event.time_range.end for event in events if event.name.startswith("autograd::engine::evaluate_function")]
    passes = [event.time_range.end for event in events if event.name == "backward"]
    averaging = sum(end - max(moment for moment in ends if moment <= end) for end in passes) / 1000
    parts = {"data": milliseconds("enumerate(DataLoader)"), "averaging": averaging, "other": milliseconds("logging")}
    parts["compute"] = milliseconds("whole") - sum(parts.values())
    print(json.dumps({use: part / milliseconds("whole") for use, part in parts.items()}))
