"""Records the flight recorder's dumps that tests/probe/test_recorder.py reads. On GPUs or on the stand-in:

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
rank, folder = int(os.environ["RANK"]), Path(os.environ.get("DUMPS", Path(__file__).parent))
torch.cuda.set_device(rank % torch.cuda.device_count())
if torch.cuda.device_count() == 1:  # NCCL lets ranks share a GPU only if it takes them to be on different hosts
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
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
dist.barrier(device_ids=[torch.cuda.current_device()])
dist.all_reduce(ones, group=last)
time.sleep(2)  # for the watchdog to retire all that

# The deadlock: rank 0 is in an all-reduce, and rank 1 in a broadcast and a receive.
if rank == 0:
    dist.all_reduce(ones, group=last)
else:
    dist.broadcast(ones, 0, group=last)
    dist.recv(ones, 0)

c10d, backend = torch._C._distributed_c10d, last._get_backend(ones.device).name()
dump = pickle.loads(c10d._dump_nccl_trace() if backend == "nccl" else c10d._dump_fr_trace(backend=backend))
for frame in (frame for entry in dump["entries"] for frame in entry["frames"]):
    in_torch = frame["filename"].partition("site-packages/")[2]
    frame["filename"] = f"site-packages/{in_torch}" if in_torch else "record.py"
name = f"torch-{torch.__version__.partition('+')[0]}-rank{rank}.pickle.gz"
(folder / name).write_bytes(gzip.compress(pickle.dumps(dump), mtime=0))
time.sleep(1)
os._exit(0)
