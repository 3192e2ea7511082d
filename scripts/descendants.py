"""For scripts that start jobs and must know when every process of one is gone."""

import contextlib
import os
import time

import psutil

from ddplaunch.reaper.linux import become_subreaper

os.environ["RES_OPTIONS"] = "attempts:0"  # torch's store asks DNS for the name of each loopback caller
become_subreaper()  # orphans then stay among our descendants


def alive():
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def wait_until(condition, timeout, poll=0.005):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            return None
        time.sleep(poll)
    return result


def kill_all():
    while left := alive():
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
