"""The server's first code. ddplaunch's own `sitecustomize` follows, with `_send_scout` replaced."""

import os
import sys

_here = os.path.dirname(__file__)
sys.path.remove(_here)
sys.path.insert(0, os.path.dirname(os.path.dirname(_here)))
from fork_server import server  # noqa: E402

del sys.path[0]
server.boot()
