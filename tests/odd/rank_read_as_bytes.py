"""Reads its rank from os.environb before the first library."""

import os
import sys

RANK = int(os.environb.get(b"RANK", b"0"))

import tqdm  # noqa: E402

sys.stdout.write(f"{tqdm.__name__} on rank {RANK}\n")
