"""Times ordinary things in a rank that has trained, in turns with another rank. Writes times.json."""

import copy
import json
import logging
import os
import pickle
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ROUNDS = 5
dist.init_process_group("gloo")
logging.basicConfig(level=logging.INFO, stream=sys.stdout)


def trainer(tensors, elements):
    """A wrapped model that has taken some steps, and the function that takes one more."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList(torch.ones(elements) for _ in range(tensors))

        def forward(self, x):
            return torch.stack(list(self.weights)).mean() * x

    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        optimizer.zero_grad()
        model(2.0).backward()
        optimizer.step()

    for _ in range(3):
        step()
    return model, step


def write_rename_remove(data):
    Path("new.bin").write_bytes(data)
    os.replace("new.bin", "old.bin")
    shutil.copyfile("old.bin", "copy.bin")
    os.remove("copy.bin")


def raise_and_catch(depth):
    def fail(left):
        return fail(left - 1) if left else {}["key"]

    try:
        fail(depth)
    except KeyError as error:
        return error


def log_an_exception(depth):
    try:
        raise raise_and_catch(depth)
    except KeyError:
        logging.exception("failed")


def in_a_pool(tasks):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(abs, range(tasks)))


def compile_anew(layers):
    torch.compiler.reset()
    torch.compile(nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers))), backend="aot_eager")(torch.ones(4))


def cases():
    """A name, how many calls to time at once, and the call. The large inputs are at least ten times the small ones."""
    for size, tensors, elements in (("small", 2, 16), ("1,000 tensors", 1000, 16), ("64 MB", 4, 1 << 22)):
        model, step = trainer(tensors, elements)
        state, calls = model.module.state_dict(), 100 if size == "small" else 1
        yield f"torch.save of the weights, {size}", calls, lambda state=state: torch.save(state, "last.pt")
        yield (
            f"a step, then that save, {size}",
            calls,
            lambda step=step, state=state: (step(), torch.save(state, "last.pt")),
        )
        yield f"torch.load, {size}", calls, lambda: torch.load("last.pt")
        yield f"safetensors, {size}", calls, lambda state=state: save_file(state, "last.safetensors")
        yield f"state_dict, {size}", calls * 10, model.state_dict
        yield f"load_state_dict, {size}", calls, lambda model=model, state=state: model.module.load_state_dict(state)
        yield f"deepcopy of the model, {size}", calls, lambda model=model: copy.deepcopy(model.module)
        yield f"making an optimizer, {size}", calls, lambda model=model: torch.optim.AdamW(model.parameters())
    for size, scale in (("small", 1), ("large", 100)):
        tensor, records = torch.ones(256 * scale), [{"id": at, "tags": [at]} for at in range(10 * scale)]
        data, calls = TensorDataset(torch.ones(16 * scale, 4)), 200 // scale
        yield f"torch.save of other data, {size}", 100, lambda tensor=tensor: torch.save(tensor, "sample.pt")
        yield f"file operations, {size}", 50, lambda scale=scale: write_rename_remove(bytes(1000 * scale))
        yield f"deepcopy of plain data, {size}", calls, lambda records=records: copy.deepcopy(records)
        yield f"pickling, {size}", calls, lambda records=records: pickle.loads(pickle.dumps(records))
        yield f"print, {size}", 200, lambda scale=scale: print("x" * 40 * scale)
        yield f"logging.warning, {size}", 200, lambda scale=scale: logging.warning("x" * 40 * scale)
        yield f"raising and catching, {size}", 200, lambda scale=scale: raise_and_catch(scale)
        yield f"logging.exception, {size}", 20, lambda scale=scale: log_an_exception(scale)
        yield f"a thread pool, {size}", 5, lambda scale=scale: in_a_pool(10 * scale)
        yield f"all_reduce, {size}", 200, lambda tensor=tensor: dist.all_reduce(tensor)
        yield f"making a loader, {size}", 200, lambda data=data: DataLoader(data, 4)
        yield f"a loader's epoch, {size}", calls, lambda data=data: list(DataLoader(data, 16))
        yield f"the same with a worker, {size}", 1, lambda data=data: list(DataLoader(data, 16, num_workers=1))
    yield "barrier", 200, dist.barrier
    yield "a subprocess", 20, lambda: subprocess.run(["true"], check=True)
    for layers in (1, 10):
        yield f"torch.compile of {layers} layers", 1, lambda layers=layers: compile_anew(layers)
    for tensors in (1000, 10_000):
        yield f"wrapping {tensors:,} tensors, and 3 steps", 1, lambda tensors=tensors: trainer(tensors, 4)
        yield f"a step with {tensors:,} tensors", 1, trainer(tensors, 4)[1]


times = {}
with open(sys.argv[1], "r+b", buffering=0) as own_turn, open(sys.argv[2], "r+b", buffering=0) as other_turn:
    own_turn.read(1)
    for name, calls, call in cases():
        for _ in range(ROUNDS if os.environ.get("ONLY", "") in name else 0):
            other_turn.write(b".")
            own_turn.read(1)
            began = time.perf_counter()
            for _ in range(calls):
                call()
            times.setdefault(name, []).append((time.perf_counter() - began) / calls * 1e6)
    other_turn.write(b".")
Path("times.json").write_text(json.dumps(times))
