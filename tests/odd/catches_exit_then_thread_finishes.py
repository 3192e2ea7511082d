"""Catches argparse's sys.exit(2), falls back to defaults, and leaves the work to a thread that outlives main."""

import argparse
import os
import sys
import threading
import time


def work():
    time.sleep(0.6 if os.environ["RANK"] == "0" else 0.1)
    sys.stdout.write(f"rank {os.environ['RANK']} ran {steps} steps\n")


parser = argparse.ArgumentParser()
parser.add_argument("steps", type=int)
try:
    steps = parser.parse_args().steps
except SystemExit:
    steps = 3
threading.Thread(target=work).start()
