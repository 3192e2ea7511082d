"""Names the job's scratch file by os.getppid(), which all ranks of a node share, and imports unequally."""

import os
import sys
import time
from pathlib import Path

mailbox = Path(f"job-{os.getppid()}")
if os.environ["LOCAL_RANK"] == "0":
    import tqdm

    Path("draft").write_text(tqdm.__name__)
    os.replace("draft", mailbox)
else:
    deadline = time.monotonic() + 20
    while not mailbox.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    sys.stdout.write(f"got {mailbox.read_text()}\n")
    mailbox.unlink()
