"""Before its imports, each rank maps anonymous memory to share a counter with a worker that it forks."""

import mmap
import os
import sys
import time

counter = mmap.mmap(-1, 8)

import numpy as np  # noqa: E402

rank = int(os.environ["RANK"])
if (pid := os.fork()) == 0:
    counter[rank] = 10 + rank
    os._exit(0)
os.waitpid(pid, 0)
open(f"done{rank}", "w").close()
while not os.path.exists(f"done{1 - rank}"):
    time.sleep(0.01)
sys.stdout.write(f"rank {rank} counted {np.frombuffer(counter, np.uint8).sum()}\n")
