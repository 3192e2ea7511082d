"""Forces UTF-8 on its output after the imports, first by reconfigure and then with a new TextIOWrapper."""

import io
import sys

import numpy as np

sys.stdout.reconfigure(encoding="utf-8")
sys.stdout = io.TextIOWrapper(sys.stdout.detach(), encoding="utf-8", line_buffering=True)
sys.stdout.write(f"Σ = {np.arange(5).sum()}\n")
