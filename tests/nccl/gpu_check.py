"""The pytest plugin of scripts/gpu-check: prints each result as it comes, and leaves out what has passed before."""

import os
import time
from pathlib import Path

import pytest

FIRST = ["test_transformer", "test_healthy_on_nccl", "test_troubles"]
_phases = {}  # the reports of each test's set-up, call and teardown


def _order(item):
    """Under a deadline, what is left out should be what says the least."""
    return FIRST.index(item.path.stem) if item.path.stem in FIRST else len(FIRST)


def pytest_collection_modifyitems(items):
    earlier = Path(os.environ["TEST_RESULTS"]).read_text().splitlines()
    passed = {line.split(maxsplit=2)[2] for line in earlier if line.startswith("PASSED ")}
    items[:] = sorted((item for item in items if item.nodeid not in passed), key=_order)


def pytest_runtest_setup():
    if time.time() > float(os.environ.get("TEST_DEADLINE", "inf")):
        pytest.skip("out of time; go on with --continue")


def pytest_report_teststatus(report):
    return (report.outcome if report.when == "call" or not report.passed else ""), "", ""


def pytest_runtest_logreport(report):
    """A test has passed only once its teardown has found nothing left, so that is when its line is written."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        return
    phases = _phases.setdefault(report.nodeid, [])
    phases.append(report)
    if report.when != "teardown":
        return
    seconds = sum(phase.duration for phase in phases)
    last = next((phase for phase in phases if not phase.passed), report)
    print(f"{last.outcome.upper()} {seconds:.0f}s {report.nodeid}", flush=True)
    if not last.passed:
        reason = last.longrepr[2] if last.skipped else last.longreprtext
        print("".join(f"    {line}\n" for line in reason.splitlines()), end="", flush=True)
