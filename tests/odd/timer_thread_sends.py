"""Both main threads wait in recv, and only a threading.Timer of rank 0 breaks the tie."""

import sys
import threading
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, message = dist.get_rank(), torch.zeros(1)
if rank == 0:
    timer = threading.Timer(3.6, dist.send, [torch.ones(1), 1])
    timer.start()
    dist.recv(message, 1)
    timer.join()
else:
    dist.recv(message, 0)
    dist.send(message + 1, 0)
sys.stdout.write(f"rank {rank} got {message.item()}\n")
dist.barrier()
time.sleep(0.5)  # under torchrun, a rank can hang or abort if gloo's threads are still at work
dist.destroy_process_group()
