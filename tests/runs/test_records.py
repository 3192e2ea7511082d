"""Run records: which are pruned, and what the commands do with a damaged one or with nowhere to write."""

import contextlib
import copy
import io
import json
import os
import shutil
import time
from pathlib import Path

import pytest
from harness import DDPLAUNCH, ROOT

from ddplaunch.cli.commands import commands
from ddplaunch.errors import LaunchError
from ddplaunch.runs import pruning, records
from ddplaunch.runs.pruning import PastRun, surplus, too_bulky
from ddplaunch.runs.validation import fault_in

pytestmark = pytest.mark.fast
STORED = ROOT / "tests/stored/format_1/ddplaunch/runs/a77e68"


@pytest.fixture
def runs(lab, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", lab.env["XDG_STATE_HOME"])
    return records.runs_folder()


def store(runs, run_id, *, ended=None, **changes):
    folder = shutil.copytree(STORED, runs / run_id)
    info = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(info | {"run_id": run_id} | changes))
    (folder / "attempt_0/rank0.log").write_text(f"output of {run_id}\n")
    if ended:
        for file in folder.rglob("*.*"):
            os.utime(file, (ended, ended))
    return folder


@pytest.mark.parametrize(
    ("sizes", "kept_runs", "removed"),
    [([], 2, []), ([1, 1], 2, []), ([1, 1, 1], 2, [0]), ([1, 6, 6], 9, [1, 0]), ([1, 99], 9, [0]), ([5, 5], 9, [])],
)
def test_the_runs_that_ended_first_are_surplus(sizes, kept_runs, removed):
    past = [PastRun(Path(), ended, size) for ended, size in enumerate(sizes)]
    assert [run.ended for run in surplus(past, kept_runs, kept_bytes=10)] == removed


def test_a_job_on_many_nodes_counts_once():
    earlier = [PastRun(Path(), ended, 1, ended) for ended in range(98)]
    first, again = ([PastRun(Path(), at + 200, 5, at + node, "job a 1") for node in range(128)] for at in (100, 400))
    assert surplus(earlier + first + again, 100, kept_bytes=200) == []
    assert surplus(earlier + first + again, 1, kept_bytes=200) == first + earlier[::-1]
    assert too_bulky(earlier + first + again, kept_bytes=200) == first[:-1]
    assert too_bulky(earlier + first + again, kept_bytes=2000) == []


def test_one_of_a_jobs_nodes_prunes_for_all(runs, monkeypatch):
    monkeypatch.setattr(pruning, "KEPT_RUNS", 1)
    monkeypatch.setattr(pruning, "_TURN", 10**12)
    nodes = {store(runs, f"node{node}", started=5, ended=9, meeting="job a 1") for node in range(3)}
    store(runs, "older", ended=2)
    pruning.prune(has_peers=True)
    spared = store(runs, "spared", ended=2)
    pruning.prune(has_peers=True)
    assert set(runs.iterdir()) == {*nodes, spared}


def test_a_long_run_that_has_just_ended_is_kept_and_comes_first(lab, runs, monkeypatch):
    monkeypatch.setattr(pruning, "KEPT_RUNS", 3)
    store(runs, "crashed", started=1000, ended=9000)
    (store(runs, "killed", started=1001, ended=8000, machine=records.this_machine()) / "report.json").unlink()
    for start in (2000, 3000):
        store(runs, f"short{start}", started=start, ended=start + 1)
    pruning.prune()
    assert [row["run_id"] for row in json.loads(lab.run("ps", "--json").out)] == ["crashed", "killed", "short3000"]
    assert "Run crashed" in lab.run("report").out


def test_pruning_spares_live_launchers_and_other_hosts(runs, monkeypatch):
    monkeypatch.setattr(pruning, "KEPT_RUNS", 1)
    running, closing = (records.RunRecord.create(["x"], "").folder for _ in range(2))
    shutil.copy(STORED / "report.json", closing)
    os.utime(closing / "report.json", (1, 1))
    elsewhere = store(runs, "elsewhere", started=1, ended=time.time() - 86400)
    for folder in elsewhere, store(runs, "expired", started=1, ended=1):
        (folder / "report.json").unlink()
    store(runs, "older", ended=2)
    newer = store(runs, "newer", ended=3)
    pruning.prune()
    assert set(runs.iterdir()) == {running, closing, elsewhere, newer}


def test_a_record_of_format_1_opens(lab):
    lab.env["XDG_STATE_HOME"] = str(STORED.parents[2])
    shown = lab.run("report", "--stacks")
    assert shown.err == "" and "rank 1 skipped a backward pass" in shown.out and "main thread" in shown.out


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"started": 5, "from_a_later_release": [None]}, ""),
        ({"started": 1e30}, "started has an impossible value"),
        ({"started": float("nan")}, "started has an impossible value"),
        ({"pid": True}, "pid has an impossible value"),
        ({"command": "train.py"}, "command has an impossible value"),
        ({"command": ["a", 1]}, "command[1] has an impossible value"),
        ({"unknown": json.loads("[" * 200 + "]" * 200)}, "it is nested too deeply"),
    ],
)
def test_a_fault_is_named(changes, fault):
    assert fault_in(records.RunInfo, json.loads((STORED / "run.json").read_text()) | changes) == fault


@pytest.mark.parametrize(
    ("file", "text", "says"),
    [
        ("run.json", "{cut", "cut short"),
        ("run.json", '{"format": 1}', "run_id is missing"),
        ("run.json", "[" * 100_000, "nested too deeply"),
        ("report.json", "[]", "names no format"),
        ("report.json", '{"format": 1, "exit_code": 1, "verdict": 3}', "verdict has an impossible value"),
        ("report.json", '{"format": 2}', "newer ddplaunch"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_record_is_named_and_hides_no_other(lab, runs, file, text, says):
    store(runs, "good01", ended=1)
    (store(runs, "bad001") / file).write_text(text)
    for command in ("ps", "report"):
        job = lab.run(command)
        assert job.code == 0 and says in job.err and "good01" in job.out and "bad001" not in job.out
    job = lab.run("report", "bad001")
    assert job.code == 1 and says in job.err.partition("ddplaunch: error: ")[2]


def paths_in(value, path=()):
    """To every value in a JSON document, but only through the first item of a list."""
    items = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    for key, item in items:
        yield *path, key
        yield from paths_in(item, (*path, key))


@pytest.mark.parametrize("file", ["run.json", "report.json"])
def test_no_wrong_value_raises_anything_but_our_error(runs, file):
    target = store(runs, "a77e68") / file
    sound = json.loads(target.read_text())
    for *outer, key in paths_in(sound):
        for wrong in (None, -1, 1e30, "\0\ud800", [], {}):
            damaged = holder = copy.deepcopy(sound)
            for step in outer:
                holder = holder[step]
            holder[key] = wrong
            target.write_text(json.dumps(damaged))
            for words in (["ps"], ["report", "--stacks"]):
                with contextlib.suppress(LaunchError), contextlib.redirect_stdout(io.StringIO()):
                    commands.main(words, standalone_mode=False)


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_a_log_that_is_no_file_is_an_error(lab, runs, make):
    make(store(runs, "a77e68") / "attempt_0/rank2.log")
    job = lab.run("logs", "--rank", 2)
    assert job.code == 1 and job.err.endswith("rank2.log is damaged (it is not a file)\n")


@pytest.mark.parametrize("words", ["ps", "report", "logs", "--help"])
@pytest.mark.parametrize(("redirect", "why"), [(">/dev/full", "No space left on device"), (">&-", "it is closed")])
def test_a_stdout_that_takes_nothing_is_an_error(lab, runs, words, redirect, why):
    store(runs, "a77e68")
    job = lab.run("-c", f"{DDPLAUNCH} {words} {redirect}", launcher=["bash"])
    assert (job.code, job.err) == (1, f"ddplaunch: error: cannot write to stdout: {why}\n")


@pytest.mark.parametrize("words", ["ps", "logs"])
def test_a_reader_that_has_left_is_no_news(lab, runs, words):
    store(runs, "a77e68")
    reader, writer = os.pipe()
    os.close(reader)
    job = lab.run(words, stdout=writer)
    os.close(writer)
    assert job.err == ""


@pytest.mark.parametrize("redirect", ["2>/dev/full", "2>&-"])
def test_a_remark_that_cannot_be_made_costs_no_output(lab, runs, redirect):
    store(runs, "good01")
    store(runs, "bad001", started=1e30)
    job = lab.run("-c", f"{DDPLAUNCH} ps {redirect}", launcher=["bash"])
    assert job.code == 0 and "good01" in job.out


def test_under_gvisor_a_machine_is_known_by_its_boot_time(monkeypatch):
    def machine(boot_time, namespace):
        with monkeypatch.context() as patch:
            patch.setattr(records.linux, "read_text", lambda path: {"/proc/stat": f"btime {boot_time}"}.get(path, ""))
            patch.setattr(os.path, "realpath", lambda path: f"pid:[{namespace}]")
            return records.this_machine()

    assert machine(1000, 111) == machine(1000, 158) != machine(2000, 111)
