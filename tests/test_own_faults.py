"""Our own processes and files fail, freeze or fall short, and the job is still accounted for."""

import shutil
import sys

from harness import ROOT

from ddplaunch.process.services import own_command


def test_helpers_run_this_copy_of_the_package(lab):
    lab.write("raise SystemExit('another version')", "other/ddplaunch/__init__.py")
    job = lab.run("--version", launcher=own_command("ddplaunch.cli.main"), env={"PYTHONPATH": "other"})
    assert job.out.startswith("ddplaunch "), job.err


def test_a_record_whose_removal_was_cut_off_is_not_taken_for_a_damaged_one(lab):
    state = lab.folder / "state/ddplaunch"
    for number in range(3):
        shutil.copytree(next((ROOT / "tests/stored/format_1/ddplaunch/runs").iterdir()), state / f"runs/{number}")
    prune = "import os, shutil; from ddplaunch.output import records; records.KEPT_RUNS = 1; {}; records.prune()"
    lab.run("-c", prune.format("os.rmdir = lambda *_, **__: os._exit(1)"), launcher=[sys.executable])
    assert lab.run("ps").err == "" and len(list(state.glob("runs/*"))) == 1
    lab.run("-c", prune.format("pass"), launcher=[sys.executable])
    assert not list(state.glob("trash/*"))


def test_a_record_that_cannot_keep_the_output_says_so(lab):
    job = lab.plain("ready(); wait_for('go'); print('lost'); time.sleep(0.5)", n=1)
    lab.await_ready(1)
    shutil.rmtree(next((lab.folder / "state").rglob("attempt_0")))
    lab.touch("go")
    assert "some output could not be written" in job.expect("ok").err
