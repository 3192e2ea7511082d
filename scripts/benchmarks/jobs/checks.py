"""Prints the mean microseconds in the probe's hooks in a step, over the first 2,048, and a hash of the weights."""

import hashlib
import sys
import time

import torch

STEPS = 2048
spent = 0.0
if bootstrap := sys.modules.get("_ddplaunch.probe.bootstrap"):
    # Every hook goes through `safely`, which the wrappers hold in a cell.
    safely = bootstrap.probe.connection.safely

    def timed(*args, **kwargs):
        global spent
        began = time.perf_counter()
        try:
            return safely(*args, **kwargs)
        finally:
            spent += time.perf_counter() - began

    loader_class, ddp_class = torch.utils.data.dataloader._BaseDataLoaderIter, torch.nn.parallel.DistributedDataParallel
    for wrapper in (
        *(torch.autograd._engine_run_backward, torch.distributed.Reducer.prepare_for_forward),
        *(ddp_class._run_ddp_forward, torch.optim.Optimizer._optimizer_step_code),
        *(loader_class.__next__, loader_class._next_index),
    ):
        wrapper.__closure__[wrapper.__code__.co_freevars.index("safely")].cell_contents = timed


class Wide(torch.nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.parts = torch.nn.ParameterList(torch.randn(64) for _ in range(tensors))

    def forward(self, x):
        return (torch.stack(list(self.parts.parameters())) * x.mean(0)).square().mean()


torch.manual_seed(0)
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(Wide(int(sys.argv[1])))
optimizer, data = torch.optim.SGD(model.parameters(), lr=0.01, foreach=True), torch.randn(STEPS * 2, 64)
for x in torch.utils.data.DataLoader(data, 2, sampler=torch.utils.data.DistributedSampler(data)):
    optimizer.zero_grad()
    model(x).backward()
    optimizer.step()
weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy().tobytes()
print(spent / STEPS * 1e6, hashlib.sha256(weights).hexdigest())
