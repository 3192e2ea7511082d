import contextlib
import signal

import pytest

pytest.register_assert_rewrite("harness")
from harness import Lab, until  # noqa: E402

# Under nohup, or as a background job, these arrive ignored, and the launchers under test would rightly keep that.
for inherited in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
    if signal.getsignal(inherited) == signal.SIG_IGN:
        signal.signal(inherited, signal.default_int_handler)


@pytest.fixture
def lab(tmp_path):
    """A folder to run jobs in. Once its launchers have ended, no process may be left."""
    lab = Lab(tmp_path)
    yield lab
    for job in lab.jobs:
        if job.process.poll() is None:  # a test may leave it running, but killing it must leave nothing either
            job.process.kill()
            job.process.wait()
            with contextlib.suppress(AssertionError):
                until(lambda: not lab.processes(), 5)
    left = lab.processes()
    lab.kill_all()
    assert not left
