"""Parses its arguments and configures logging to a late-opened file before it imports a library."""

import argparse
import logging
import os
import sys

parser = argparse.ArgumentParser()
parser.add_argument("--local-rank", type=int, default=os.getenv("LOCAL_RANK"))
arguments = parser.parse_args()
handlers = [logging.StreamHandler(sys.stdout), logging.FileHandler(f"{arguments.local_rank}.log", delay=True)]
logging.basicConfig(level="INFO", format="%(processName)s %(threadName)s %(lineno)d %(message)s", handlers=handlers)

import numpy as np  # noqa: E402

logging.info("rank %d has %d", arguments.local_rank, np.arange(3).sum())
