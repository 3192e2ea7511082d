"""Sets multiprocessing's authkey before its imports, so that all ranks could reach one manager."""

import multiprocessing
import sys

multiprocessing.current_process().authkey = b"one key for the job"

import tqdm  # noqa: E402

is_kept = multiprocessing.current_process().authkey == b"one key for the job"
sys.stdout.write(f"{tqdm.__name__} key kept: {is_kept}\n")
