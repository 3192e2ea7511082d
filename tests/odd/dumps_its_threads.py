"""Lists where its threads are with the usual recipe, which looks up each of sys._current_frames() in threading."""

import sys
import threading
import time

time.sleep(0.05)
names = {thread.ident: thread.name for thread in threading.enumerate()}
for ident, frame in sys._current_frames().items():
    sys.stdout.write(f"{names[ident]} is in {frame.f_code.co_name}\n")
