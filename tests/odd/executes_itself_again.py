"""After importing a library, executes itself again with a fixed hash seed, and at last becomes a shell."""

import os
import sys

import tqdm

if "ODD_SECOND_TIME" not in os.environ:
    os.environ.update(ODD_SECOND_TIME="1", PYTHONHASHSEED="3")
    os.execv(sys.executable, sys.orig_argv)
os.execlp("sh", "sh", "-c", f'echo "rank $RANK {tqdm.__name__} {hash("seed") % 1000}"')
