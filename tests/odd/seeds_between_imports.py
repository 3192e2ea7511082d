"""Seeds and draws from NumPy's and Python's generators, and then imports another library."""

# ruff: noqa: E402
import random
import sys

import numpy as np

np.random.seed(7)
first = np.random.randint(1000)
import tqdm

random.seed(7)
from numpy import polynomial

sys.stdout.write(f"{first} {np.random.randint(1000)} {random.randrange(1000)} {tqdm.__name__} {polynomial.__name__}\n")
