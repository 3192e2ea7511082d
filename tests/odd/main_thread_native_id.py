"""Reads its main thread's statistics from /proc, by the id that threading keeps."""

import sys
import threading
from pathlib import Path

import tqdm

status = Path(f"/proc/self/task/{threading.current_thread().native_id}/status").read_text()
sys.stdout.write(f"{tqdm.__name__} {'voluntary_ctxt_switches' in status}\n")
