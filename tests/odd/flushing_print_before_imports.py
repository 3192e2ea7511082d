"""Replaces print with a functools.partial, and uses it before, between and after its imports."""

# ruff: noqa: E402
import functools
import os

print = functools.partial(print, end="", flush=True)
print("loading tqdm\n")
import tqdm

print("loading numpy\n")
import numpy as np

print(f"rank {os.environ['RANK']} has {tqdm.__name__} and {np.__name__}\n")
