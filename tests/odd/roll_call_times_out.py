"""Rank 0 calls the roll in a group with a short timeout, catches the error, and both go on in the default group."""

import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
roll_call = dist.new_group(timeout=timedelta(seconds=4) if torch.__version__ < "2.5" else None)  # ignores the call's
rank, total = dist.get_rank(), torch.ones(1)
try:
    if rank == 0:
        options = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=4)
        roll_call.allreduce([torch.ones(1)], options).wait()
except RuntimeError:
    sys.stdout.write("nobody answered\n")
dist.all_reduce(total)
sys.stdout.write(f"rank {rank} total {total.item()}\n")
time.sleep(0.5)  # under torchrun, a rank can hang or abort if gloo's threads are still at work
dist.destroy_process_group()
