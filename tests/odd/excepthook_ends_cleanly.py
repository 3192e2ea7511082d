"""Ends by an exception that its excepthook turns into code 0, after a slow write of the results."""

import os
import sys
import time


class Converged(Exception):
    pass


def hook(kind, error, traceback):
    time.sleep(0.3 * int(os.environ["RANK"]))
    sys.stdout.write(f"{kind.__name__}: {error}\n")
    sys.exit(0)


sys.excepthook = hook
raise Converged("at step 4")
