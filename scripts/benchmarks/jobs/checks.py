"""Prints the microseconds that the probe adds to a step with a loader, the step's own, and a hash of the weights.

Every other step runs without the hooks, and the figure is the median difference between neighbours. To that is added
what a median leaves out: the samples of the weights, and the processor time of the probe's thread.
"""

import hashlib
import statistics
import sys
import time
from pathlib import Path

import torch

TENSORS, STEP, PAIRS = int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
LOADER, DDP = torch.utils.data.dataloader._BaseDataLoaderIter, torch.nn.parallel.DistributedDataParallel
HOOKED = [
    *((torch.autograd, "_engine_run_backward"), (torch.distributed.Reducer, "prepare_for_forward")),
    *((DDP, "_run_ddp_forward"), (torch.optim.Optimizer, "_optimizer_step_code")),
    *((LOADER, "__next__"), (LOADER, "_next_index")),
]
probe = getattr(sys.modules.get("_ddplaunch.probe.bootstrap"), "probe", None)
hooks = [getattr(*place) for place in HOOKED]
originals = [getattr(hook, "__wrapped__", lambda self: None) for hook in hooks]
sampling = 0.0


def timed(sample):
    def sample_and_time(*arguments):
        global sampling
        began = time.perf_counter()
        sample(*arguments)
        sampling += time.perf_counter() - began

    return sample_and_time


def thread_seconds():
    threads = Path("/proc/self/task").iterdir()
    own = (each for each in threads if probe and float(each.name) in probe.connection.page.values.tolist())
    return sum(int((each / "schedstat").read_text().split()[0]) for each in own) / 1e9


class Wide(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ParameterList(torch.randn(64) for _ in range(TENSORS))

    def forward(self, x):
        return (torch.stack(list(self.parts.parameters())) * x.mean(0)).square().mean()


torch.manual_seed(0)
torch.distributed.init_process_group("gloo")
model = DDP(Wide())
optimizer, data = torch.optim.SGD(model.parameters(), lr=0.01, foreach=True), torch.randn(PAIRS * 4, 64)
batches = iter(torch.utils.data.DataLoader(data, 2, sampler=torch.utils.data.DistributedSampler(data)))
if probe:
    probe.replicas._after_sampled_update = timed(probe.replicas._after_sampled_update)
times, thread_began, job_began = [], thread_seconds(), time.perf_counter()
for step in range(2 * PAIRS):
    for (owner, name), function in zip(HOOKED, originals if step % 2 else hooks, strict=True) if probe else ():
        setattr(owner, name, function)
    began = time.perf_counter()
    optimizer.zero_grad()
    model(next(batches)).backward()
    optimizer.step()
    times.append(time.perf_counter() - began)
    while time.perf_counter() < began + STEP:
        pass
in_hooks = statistics.median(on - off for on, off in zip(times[::2], times[1::2], strict=True))
in_thread = (thread_seconds() - thread_began) / (2 * PAIRS)
weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy().tobytes()
print(*(each * 1e6 for each in (in_hooks, sampling / PAIRS, in_thread)), hashlib.sha256(weights).hexdigest())
