"""A class defined before the first library holds a log file, which only the interpreter's exit flushes."""

import os


class Log:
    file = None


import numpy as np  # noqa: E402

Log.file = open(f"log{os.environ['RANK']}.txt", "w")  # noqa: SIM115
Log.file.write(f"sum {np.arange(4).sum()}\n")
