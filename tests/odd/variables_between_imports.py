"""Sets, changes and removes variables between its imports, one with putenv, and shows what a child inherits."""

import os
import subprocess
import sys

os.environ["TQDM_NCOLS"] = "33"
os.environ["OMP_NUM_THREADS"] = "2"
os.putenv("MASTER_PORT", "12345")
import tqdm

os.environ["OPENBLAS_NUM_THREADS"] = "1"
del os.environ["TQDM_NCOLS"]
import numpy as np

line = 'echo "$OMP_NUM_THREADS $OPENBLAS_NUM_THREADS ${TQDM_NCOLS-unset} $MASTER_PORT"'
seen = subprocess.check_output(line, shell=True, text=True)
with tqdm.tqdm(np.arange(2), leave=False) as bar:
    sys.stdout.write(f"{bar.ncols} {seen}")
