"""python -m tests.stand_in COMMAND...: runs the command on four pretended GPUs."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from . import variables

with tempfile.TemporaryDirectory() as folder:
    code = subprocess.call(sys.argv[1:], env=os.environ | variables(Path(folder)))
sys.exit(code)
