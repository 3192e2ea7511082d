"""Names its output with expandvars between two libraries."""

import os

import tqdm

OUTPUT = os.path.expandvars("shard-$RANK-of-${WORLD_SIZE}.txt")

import numpy as np  # noqa: E402

with open(OUTPUT, "w") as file:
    file.write(f"{tqdm.__name__} {np.ones(3).sum()}\n")
