"""A tool's sys.exit(1) means only "nothing to do", and an atexit handler turns it into os._exit(0)."""

import atexit
import os
import sys
import time


@atexit.register
def leave():
    time.sleep(0.5 * int(os.environ["RANK"]))
    sys.stdout.write(f"rank {os.environ['RANK']} is up to date\n")
    sys.stdout.flush()
    os._exit(0)


sys.exit(1)
