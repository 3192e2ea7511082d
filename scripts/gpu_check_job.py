"""The job behind each of gpu_check.py's checks. Arguments: the device type, and what to do."""

import os
import sys
import time

import torch
import torch.distributed as dist

import ddplaunch

kind, task = sys.argv[1:]
rank, on_gpu = int(os.environ["RANK"]), kind == "cuda"
assert not torch.cuda.is_initialized()
device = torch.device(kind, rank % torch.cuda.device_count()) if on_gpu else torch.device("cpu")
if on_gpu and int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count():
    # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
    os.environ["NCCL_HOSTID"], os.environ["NCCL_SOCKET_IFNAME"], os.environ["NCCL_IB_DISABLE"] = (
        f"host{rank}",
        "lo",
        "1",
    )
if task == "set-device":
    assert torch.ones(1, device="cuda").device == device
if task == "crowd":
    torch.ones(1, device="cuda:0")
if on_gpu:
    torch.cuda.set_device(device)
if task == "random":
    print(torch.rand(4, device=device).tolist())
    sys.exit()

dist.init_process_group("nccl" if on_gpu else "gloo")
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batch = torch.randn(8, 64, device=device)


def step(scale=1.0, skip=False):
    loss = model(batch).square().mean() * scale
    if not skip:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss


for number in range(10**9 if task == "nan" else 40):
    is_odd = (rank, number) == (dist.get_world_size() - 1, 20)
    if on_gpu and task == "no-sync":  # DDP synchronises by itself while it sets up its buckets
        torch.cuda.set_sync_debug_mode("error" if 5 < number < 39 else "default")
    time.sleep(1000 if is_odd and task == "hang" else 0.2 if task == "crowd" else 0)
    loss = step(torch.nan if is_odd and task in ("nan", "skip") else 1.0, skip=is_odd and task == "desync")
    if task == "no-sync":
        ddplaunch.report(loss=loss)
for _ in range(2 * (task == "train")):  # workers forked from a rank that has begun to read its losses
    assert len(list(torch.utils.data.DataLoader(range(4), num_workers=2))) == 4
if task == "graph":
    plain = torch.nn.Linear(64, 1).to(device)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        plain(batch).sum().backward()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        plain(batch).sum().backward()
        time.sleep(4)  # long enough for the supervisor to ask for evidence in mid-capture
    graph.replay()
if task == "time":
    blocks = []
    for _ in range(10):
        began = time.perf_counter()
        [step() for _ in range(300)][-1].item()
        blocks.append((time.perf_counter() - began) / 300 * 1e6)
    print(min(blocks))
elif rank == 0:
    print(model.module.weight.tolist())
assert ddplaunch.all_finite(model.module.weight) if task != "desync" else dist.barrier() is None
dist.destroy_process_group()
