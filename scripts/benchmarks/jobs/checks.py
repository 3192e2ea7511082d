"""Prints the microseconds that the probe adds to a DDP step with a loader, and a hash of the weights.

One step of each pair, by chance, runs without the hooks. Steps in which the hooks do more are counted
apart, since a median would leave them out. To that is added the processor time of the probe's thread. The figures
are given for the job's first minute, and for the rest.

That is the host's time. With `busy` as a last argument a GPU works for the length of the step, the script reads its
loss, and the figures are those of the whole step.
"""

import hashlib
import json
import random
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch

TENSORS, STEP, PAIRS, MICRO_BATCHES = int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
IS_GPU_BUSY = sys.argv[5:] == ["busy"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FIRST_PAIRS = round(60 / STEP / 2)
LOADER, DDP = torch.utils.data.dataloader._BaseDataLoaderIter, torch.nn.parallel.DistributedDataParallel
HOOKED = [
    *((torch.autograd, "_engine_run_backward"), (torch.distributed.Reducer, "prepare_for_forward")),
    *((DDP, "_run_ddp_forward"), (torch.optim.Optimizer, "_optimizer_step_code")),
    *((LOADER, "__next__"), (LOADER, "_next_index")),
]
probe = getattr(sys.modules.get("_ddplaunch.probe.bootstrap"), "probe", None)
has_hooks, chance = True, random.Random(0)


def switchable(hook):
    """Setting a class's attribute in each step would throw away what Python has cached about it."""
    original = getattr(hook, "__wrapped__", lambda self: None)
    return lambda *args, **kwargs: (hook if has_hooks else original)(*args, **kwargs)


def thread_seconds():
    threads = Path("/proc/self/task").iterdir()
    own = (each for each in threads if float(each.name) in probe.connection.page.values.tolist())
    return sum(int((each / "schedstat").read_text().split()[0]) for each in own) / 1e9


def cycles_of(seconds):
    for _ in range(2):  # the first loads the kernel, and brings the clock up
        began = time.perf_counter()
        torch.cuda._sleep(10**9)
        torch.cuda.synchronize()
    return round(seconds * 10**9 / (time.perf_counter() - began))


class Wide(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ParameterList(torch.randn(64) for _ in range(TENSORS))

    def forward(self, x):
        if IS_GPU_BUSY and probe:
            torch.cuda._sleep(cycles)
        return (torch.stack(list(self.parts.parameters())) * x.mean(0)).square().mean()


def step(with_hooks):
    """Returns the seconds of its work, and then spins until it has lasted long enough."""
    global has_hooks
    has_hooks, began = with_hooks, time.perf_counter()
    optimizer.zero_grad()
    for _ in range(MICRO_BATCHES):
        (loss := model(next(batches)[0].to(DEVICE, non_blocking=True))).backward()
    optimizer.step()
    if IS_GPU_BUSY:
        loss.item()
    seconds = time.perf_counter() - began
    while time.perf_counter() < began + STEP:
        pass
    return seconds


def costs(pairs):
    thread_began, differences = thread_seconds(), defaultdict(list)
    for _ in range(pairs):
        was_routine, next_sample = probe.routine.expects is not None, probe.replicas._models[0].next_sample
        seconds = {with_hooks: step(with_hooks) for with_hooks in chance.sample([True, False], 2)}
        is_sampled = next_sample != probe.replicas._models[0].next_sample
        differences[was_routine, probe.timing.is_timed, is_sampled].append(seconds[True] - seconds[False])
    hooks = sum(statistics.median(kind) * len(kind) for kind in differences.values()) / pairs
    return {"hooks": hooks * 1e6, "thread": (thread_seconds() - thread_began) / (2 * pairs) * 1e6}


torch.manual_seed(0)
torch.distributed.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
cycles = cycles_of(STEP / MICRO_BATCHES) if IS_GPU_BUSY else 0
model = DDP(Wide().to(DEVICE))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=True)
rows = PAIRS * 4 * MICRO_BATCHES
data = torch.utils.data.TensorDataset(torch.randn(rows, 64), torch.arange(rows))
batches = iter(torch.utils.data.DataLoader(data, 2, sampler=torch.utils.data.DistributedSampler(data)))
if probe:
    for owner, name in HOOKED:
        setattr(owner, name, switchable(getattr(owner, name)))
    result = {"first minute": costs(FIRST_PAIRS), "later": costs(PAIRS - FIRST_PAIRS)}
else:
    result, STEP = {}, 0
    for _ in range(2 * PAIRS):
        step(False)
weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy().tobytes()
print(json.dumps(result | {"weights": hashlib.sha256(weights).hexdigest()}))
