"""Records the flight recorder's dumps that tests/test_recorder.py reads. On GPUs or on the stand-in:

python -m tests.stand_in torchrun --nproc-per-node 2 tests/stored/recorder/record.py
"""

import gzip
import os
import pickle
import time
from pathlib import Path

import torch
import torch.distributed as dist

os.environ["TORCH_NCCL_TRACE_BUFFER_SIZE"] = "2000"
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
pair, last, ones = dist.new_group([0, 1]), dist.new_group([0, 1]), torch.ones(8, device="cuda")

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).cuda())
model(ones).sum().backward()
exchange = [dist.P2POp(dist.isend, ones, 1 - rank, pair), dist.P2POp(dist.irecv, ones.clone(), 1 - rank, pair)]
for work in dist.batch_isend_irecv(exchange):
    work.wait()
dist.all_reduce(ones, group=pair)
dist.send(ones, 1) if rank == 0 else dist.recv(ones, 0)
uneven = [torch.ones(size, device="cuda") for size in (2, 3)]
dist.all_gather(uneven, uneven[rank].clone())
with dist._coalescing_manager():
    dist.all_reduce(ones)
    dist.all_reduce(ones.clone())
dist.barrier(device_ids=[rank])
dist.all_reduce(ones, group=last)
time.sleep(1)  # for the watchdog to retire all that

# The deadlock: rank 0 is in an all-reduce, and rank 1 in a broadcast and a receive.
if rank == 0:
    dist.all_reduce(ones, group=last)
else:
    dist.broadcast(ones, 0, group=last)
    dist.recv(ones, 0)

dump = pickle.loads(torch._C._distributed_c10d._dump_nccl_trace())
for frame in (frame for entry in dump["entries"] for frame in entry["frames"]):
    in_torch = frame["filename"].partition("site-packages/")[2]
    frame["filename"] = f"site-packages/{in_torch}" if in_torch else "record.py"
name = f"torch-{torch.__version__.partition('+')[0]}-rank{rank}.pickle.gz"
Path(__file__).with_name(name).write_bytes(gzip.compress(pickle.dumps(dump), mtime=0))
time.sleep(1)
os._exit(0)
