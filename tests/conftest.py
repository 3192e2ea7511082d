import contextlib
import os
import signal

import pytest

pytest.register_assert_rewrite("harness")
from harness import Lab, until  # noqa: E402

# Under nohup, or as a background job, these arrive ignored, and the launchers under test would rightly keep that.
for inherited in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
    if signal.getsignal(inherited) == signal.SIG_IGN:
        signal.signal(inherited, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--no-fork-server", action="store_true", help="let every job import torch itself")


@pytest.fixture
def lab(request, tmp_path, tmp_path_factory):
    """A folder to run jobs in, which ends up in `tmp_path`. Once its launchers have ended, no process may be left."""
    folder = tmp_path_factory.getbasetemp() / "lab"
    folder.mkdir()
    may_fork = not (request.config.getoption("--no-fork-server") or request.node.get_closest_marker("real_start"))
    lab = Lab(folder, may_fork and "TEST_DDPLAUNCH" not in os.environ)
    yield lab
    for job in lab.jobs:
        if job.process.poll() is None:  # a test may leave it running, but killing it must leave nothing either
            job.process.kill()
            job.process.wait()
            with contextlib.suppress(AssertionError):
                until(lambda: not lab.processes(), 5)
    left = lab.processes()
    lab.kill_all()
    folder.rename(tmp_path / "lab")
    assert not left
