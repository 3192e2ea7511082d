"""Prints so many bytes, and then takes small steps for ever."""

import os
import sys
import time
from pathlib import Path

import ddplaunch

print(("x" * 99 + "\n") * (int(sys.argv[1]) // 100))
Path(f"ready.{os.environ['RANK']}").write_text(str(time.monotonic()))
while True:
    time.sleep(0.2)
    ddplaunch.beat()
