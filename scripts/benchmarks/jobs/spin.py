"""Ranks spin, as they do when waiting in NCCL; rank 1 notes the time and dies."""

import os
import time
from pathlib import Path

Path(f"ready{os.environ['RANK']}").touch()
while len(list(Path().glob("ready*"))) < int(os.environ["WORLD_SIZE"]):
    time.sleep(0.01)
if os.environ["RANK"] == "1":
    Path("died").write_text(str(time.monotonic()))
    os._exit(3)
os.nice(19)
while True:
    pass
