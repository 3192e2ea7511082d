"""Our own processes and files fail, freeze or fall short, and the job is still accounted for."""

import contextlib
import shutil
import sys
import time
from unittest.mock import Mock

import psutil
import pytest
from harness import PLAIN, ROOT, until

from ddplaunch.reaper.services import own_command
from ddplaunch.runtime.ranks.memory_watch import MemoryWatch


def test_helpers_run_this_copy_of_the_package(lab):
    lab.write("raise SystemExit('another version')", "other/ddplaunch/__init__.py")
    job = lab.run("--version", launcher=own_command("ddplaunch.cli.main"), env={"PYTHONPATH": "other"})
    assert job.out.startswith("ddplaunch "), job.err


def test_a_record_whose_removal_was_cut_off_is_not_taken_for_a_damaged_one(lab):
    state = lab.folder / "state/ddplaunch"
    for number in range(3):
        shutil.copytree(next((ROOT / "tests/stored/format_1/ddplaunch/runs").iterdir()), state / f"runs/{number}")
    prune = "import os, shutil; from ddplaunch.runs import pruning; pruning.KEPT_RUNS = 1; {}; pruning.prune()"
    lab.run("-c", prune.format("os.rmdir = lambda *_, **__: os._exit(1)"), launcher=[sys.executable])
    assert lab.run("ps").err == "" and len(list(state.glob("runs/*"))) == 1
    lab.run("-c", prune.format("pass"), launcher=[sys.executable])
    assert not list(state.glob("trash/*"))


@pytest.mark.fast
def test_a_record_that_cannot_keep_the_output_says_so(lab):
    job = lab.plain("ready(); wait_for('go'); print('lost'); time.sleep(0.5)", n=1)
    lab.await_ready(1)
    shutil.rmtree(next((lab.folder / "state").rglob("attempt_0")))
    lab.touch("go")
    assert "some output could not be written" in job.expect("ok").err


def test_a_template_that_freezes_in_its_import_gives_way_to_a_cold_start(lab):
    lab.write(
        "import os, signal\nif open('/proc/self/comm').read().startswith('ddp'): signal.raise_signal(signal.SIGSTOP)",
        "site-packages/slow.py",
    )
    script = lab.write("import slow; print('trained')")
    job = lab.start("--start", "auto", script, env={"PYTHONPATH": str(lab.folder / "site-packages")}).expect("ok")
    assert job.out == "trained\n" and job.report["start"]["mode"] == "cold" and "is stopped, so the ranks" in job.err


def frozen_before_a_restart(lab):
    code = "ready(); wait_for('go'); print(os.environ['TORCHELASTIC_RESTART_COUNT']); sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')"
    flags = ["--start", "auto", "--max-restarts", 1, "--event-log-handler", "console"]
    job = lab.start(*flags, lab.write(code, preamble="import numpy\n" + PLAIN))
    lab.await_ready(1)
    template = job.named("ddp-template")
    template.suspend()
    lab.touch("go")
    return job, template


@pytest.mark.fast
def test_a_template_that_is_frozen_at_a_restart_gives_way_to_a_cold_start(lab):
    job, _ = frozen_before_a_restart(lab)
    assert job.expect("ok").out == "0\n1\n" and "so the ranks start cold" in job.err


@pytest.mark.fast
def test_no_rank_starts_after_a_stop(lab):
    job, template = frozen_before_a_restart(lab)
    until(lambda: job.err.count("attempt_started") == 2)
    job.process.terminate()
    until(lambda: job.err.count("attempt_ended") == 2, 20)
    with contextlib.suppress(psutil.Error):
        template.resume()
    assert job.expect("interrupted", code=143).out == "0\n"


def test_with_the_keeper_frozen_a_crash_is_still_the_ranks(lab):
    job = lab.plain("ready(); wait_for('go'); {}['label'] if RANK else time.sleep(1000)")
    lab.await_ready()
    job.named("ddp-keeper").suspend()
    lab.touch("go")
    job.expect("crash", [1], "KeyError", "the ranks' parent process, did not answer", code=1)


def test_a_start_that_fails_half_way_does_not_wait_for_ranks_that_never_ran(lab):
    second_fails = (
        "import os; from ddplaunch.runtime.reporting.relay import Relay; real = Relay.open_rank; "
        "Relay.open_rank = lambda self, routes, rank, *rest: os.dup(-1) if rank else real(self, routes, rank, *rest); "
        "from ddplaunch.cli.main import main; main()"
    )
    job = lab.plain("time.sleep(1000)", "--shutdown-timeout", "off", launcher=[sys.executable, "-c", second_fails])
    job.expect("crash", [], "a rank could not be started", code=1)


@pytest.mark.parametrize(
    "broken",
    ["render.wording.words_for", "render.last_screen.describe_faults", "runtime.reporting.conclusion.mean_of"],
)
def test_a_fault_in_wording_costs_neither_the_restart_nor_the_report(lab, broken):
    module, _, name = f"ddplaunch.{broken}".rpartition(".")
    launcher = f"import {module}; {module}.{name} = None; from ddplaunch.cli.main import main; main()"
    code = "print('attempt'); sys.exit(7) if os.environ['TORCHELASTIC_RESTART_COUNT'] == '1' else {}['label']"
    job = lab.plain(code, "--max-restarts", 1, n=1, launcher=[sys.executable, "-c", launcher])
    job.expect("crash", [0], code=7)
    assert job.out == "attempt\n" * 2 and "ddplaunch has a fault in" in job.err and "ddplaunch: crash" in job.err


@pytest.mark.fast
def test_the_memory_watch_goes_on_after_a_measurement_has_failed():
    loop = Mock(**{"in_thread.side_effect": lambda measure, take: take(None)})
    watch = MemoryWatch(loop, Mock(shielded=lambda _: lambda function: function), tell=Mock())
    rank = Mock(view=Mock(ending=None))
    for step in (10, 20):
        rank.steps = step
        watch.look_if_due([rank], time.monotonic() + step)
    assert loop.in_thread.call_count == 2


def test_a_fault_in_the_thread_that_looks_at_checkpoints_is_shown_by_the_loop(lab):
    launcher = """if True:
        import threading
        from ddplaunch.checkpoints.aftermath import Aftermath
        from ddplaunch.cli.main import main
        from ddplaunch.runtime.reporting.output import Output
        def warn(self, key, text, real=Output.warn):
            real(self, key, f"{threading.current_thread().name}: {text}")
        Aftermath.conclude, Output.warn = None, warn
        main()
    """
    job = lab.plain("pass", n=1, launcher=[sys.executable, "-c", launcher]).expect("ok")
    assert "MainThread: ddplaunch has a fault in looking at checkpoints" in job.report["warnings"][0]
