"""The only rank forms a group of two with a helper that it forks, and then joins the job's own group."""

# ranks: 1
import multiprocessing
import sys
import tempfile
import time

import torch
import torch.distributed as dist


def exchange(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    total = torch.tensor([rank + 1.0])
    dist.all_reduce(total)
    sys.stdout.write(f"member {rank} total {total.item()}\n")
    dist.barrier()
    dist.destroy_process_group()


with tempfile.TemporaryDirectory() as folder:
    helper = multiprocessing.get_context("fork").Process(target=exchange, args=[0, folder])
    helper.start()
    exchange(1, folder)
    helper.join()
dist.init_process_group("gloo")
dist.barrier()
sys.stdout.write(f"world {dist.get_world_size()}, helper gave {helper.exitcode}\n")
time.sleep(0.5)  # under torchrun, a rank can hang or abort if gloo's threads are still at work
dist.destroy_process_group()
