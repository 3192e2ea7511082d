"""The sandbox around plain shell commands: no real file changes, and what was made is gone."""

import math
import os
import random
import sqlite3
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from confined import has_overlay

from ddplaunch.rehearsal.sandbox.downloads import downloads
from ddplaunch.rehearsal.sandbox.means import find_means
from ddplaunch.rehearsal.sandbox.places import cache_folders
from ddplaunch.rehearsal.sandbox.sandbox import Sandbox
from ddplaunch.runs.remains import Remains, remove_tree

pytestmark = pytest.mark.fast


def contents(folder):
    def state(path):
        status = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        return status.st_mode, content, path.is_dir() or status.st_mtime_ns

    return {str(path.relative_to(folder)): state(path) for path in folder.rglob("*")}


class Box:
    def __init__(self, root, means):
        self.root, self.sandbox, self.refusals = root, Sandbox(means, Remains(None, "")), []
        self.sandbox.on_refusal = lambda refusal, _: self.refusals.append(os.path.relpath(refusal.path, root))

    def start(self, script):
        command, pipe = [*self.sandbox.wrapper([]), "sh", "-ec", script], subprocess.PIPE
        self.process = subprocess.Popen(command, env=os.environ | self.sandbox.environment, stdin=pipe, stdout=pipe)

    def serve_until(self, condition):
        while not condition():
            self.sandbox.serve(0.005)

    def finish(self, cut_at=math.inf):
        self.process.stdin.close()
        self.serve_until(lambda: self.process.poll() is not None)
        self.sandbox.end_run(cut_at)
        with self.process.stdout as output:
            return self.process.returncode, output.read().decode().split()

    def run(self, script, **options):
        self.start(script)
        return self.finish(**options)


@pytest.fixture
def box(tmp_path, monkeypatch):
    """Makes a sandbox for tmp_path/project, beside tmp_path/runs. Both have been used before."""
    for name in ("project/last.pt", "project/old/1.pt", "runs/last.pt", "runs/old/1.pt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("real")
    (tmp_path / "project/runs").symlink_to("../runs")
    (tmp_path / "runs/latest").symlink_to("last.pt")
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in [name for name in os.environ if name.startswith(("XDG_", "HF_", "TORCH_", "TRITON_"))]:
        monkeypatch.delenv(name)
    folders = []

    def make(*, overlay=False, guard=True):
        folders.append((means := find_means()).folder)
        if overlay and not has_overlay():
            pytest.skip("this container allows no overlay")
        assert means.has_guard and (means.has_overlay or not overlay)
        return Box(tmp_path, replace(means, has_overlay=overlay, has_guard=guard))

    yield make
    for folder in folders:
        remove_tree(folder)


def python(code):
    return f'{sys.executable} -S -c "import os; {code}"'


CHANGES = [
    "echo toy > last.pt",
    "echo toy >> latest",
    "echo toy > new; mv new last.pt",
    "ln -s last.pt mine; echo toy > mine",
    "ln -sfn other latest",
    "ln last.pt mine; echo toy > mine",
    "ln last.pt $TMPDIR/mine; echo toy > $TMPDIR/mine",
    "sed -i s/real/toy/ last.pt",
    "truncate -s 0 last.pt",
    "chmod 600 last.pt",
    "touch last.pt",
    "rm -r old",
    "mv old older",
    "mkdir a; echo toy > a/../last.pt",
    "exec 3< last.pt; echo toy > /dev/fd/3",
    python("os.fchmod(os.open('last.pt', os.O_RDONLY), 0o600)"),
    python("os.unlink('1.pt', dir_fd=os.open('old', os.O_RDONLY))"),
]


def test_no_way_of_changing_a_real_file_gets_through(box):
    box = box()
    before = contents(box.root)
    for change in CHANGES:
        box.refusals.clear()
        assert box.run(f"cd runs; {change}")[0], change
        assert set(box.refusals) <= {"runs/last.pt", "runs/latest", "runs/old/1.pt"} and box.refusals, change
        box.sandbox.reset()
        assert contents(box.root) == before, change


def test_a_real_folder_keeps_its_mode_and_that_is_no_stop(box):
    box = box()
    before = contents(box.root)
    assert box.run("chmod 700 old; mkdir new; chmod 710 new; stat -c %a new") == (0, ["710"])
    assert (box.refusals, box.sandbox.close()) == ([], []) and contents(box.root) == before


def test_under_the_overlay_they_all_work_and_a_link_to_elsewhere_is_still_guarded(box):
    box = box(overlay=True)
    before = contents(box.root)
    for change in CHANGES:
        if "$TMPDIR" not in change:
            assert box.run(change)[0] == 0, change
            box.sandbox.reset()
    assert box.run("cat last.pt; echo; ls . old") == (0, ["real", ".:", "last.pt", "old", "runs", "old:", "1.pt"])
    assert box.run("ln -s ../runs/last.pt mine; echo toy > mine")[0] and box.refusals == ["runs/last.pt"]
    assert box.sandbox.close() == [] and contents(box.root) == before


def test_without_a_listener_all_but_the_overlay_is_read_only(box):
    box = box(overlay=True, guard=False)
    before = contents(box.root)
    assert box.run("echo toy > last.pt; echo toy > $TMPDIR/a; echo > /dev/null; cat last.pt") == (0, ["toy"])
    assert box.run("echo toy > runs/last.pt")[0] and box.run("mkdir runs/new")[0]
    assert box.sandbox.close() == [] and contents(box.root) == before


@pytest.mark.parametrize("seed", range(3))
def test_what_it_makes_is_its_own_to_change_and_is_gone_afterwards(box, seed):
    box, draw = box(), random.Random(seed)
    steps = ["echo x > {}", "echo x >> {}", "mv -T {} {}", "cp -a {} {}", "rm -r {}", "mkdir {}", "ln {} {}"]
    steps += ["ln -s {} {}", "touch {}", "chmod 700 {}", "(echo x >> {0} & echo y >> {0}; wait)"]
    names = ["a", "b", "c", "a/a", "a/b", "b/a", "$TMPDIR/a", "runs/a"]
    before = contents(box.root)
    lines = [f"{draw.choice(steps).format(*draw.choices(names, k=2))} || true" for _ in range(200)]
    assert box.run("exec 2> /dev/null\n" + "\n".join(lines))[0] == 0
    assert (box.refusals, box.sandbox.close()) == ([], [])
    assert contents(box.root) == before


@pytest.mark.parametrize(
    ("own", "others"),
    [
        ("echo toy > new/a", "echo real > new/a"),
        ("echo toy > new/a", "echo real > b; mv b new/a"),
        ("exec 3>> new/a", "echo real >> new/a"),
    ],
)
def test_a_file_that_another_process_has_written_is_neither_changed_nor_removed(box, own, others):
    box = box()
    box.start(f"mkdir new; {own}; mkdir ready; read _ || true; echo toy > new/a")
    box.serve_until(Path("ready").exists)
    subprocess.run(others, shell=True, check=True)
    assert box.finish()[0] and box.refusals == ["project/new/a"]
    assert box.sandbox.close() == [f"{os.getcwd()}/new/", f"{os.getcwd()}/new/a"]
    assert Path("new/a").read_text() == "real\n"


def test_a_file_that_another_process_has_open_for_writing_is_left(box):
    box = box()
    box.run("echo toy > log")
    with open("log", "a"):
        assert box.sandbox.close() == [f"{os.getcwd()}/log"]


def test_a_checkout_with_a_restored_cache_just_works(box):
    subprocess.run("git init -q; git add last.pt; touch last.pt; mkdir out", shell=True, check=True)
    cached = ["home/.cache/huggingface/hub/refs/main", "project/__pycache__/a.pyc"]
    box, database = box(), sqlite3.connect("study.db")
    for name in cached:
        (box.root / name).parent.mkdir(parents=True)
        (box.root / name).write_text("old")
    Path("data.lock").touch()
    database.execute("create table trials(x)")
    database.close()
    index = Path(".git/index").read_bytes()
    reads = python("import sqlite3; sqlite3.connect('study.db').execute('select * from trials')")
    script = f"git status; git diff; echo > ../{cached[0]}; echo > ../{cached[1]}; : > data.lock; {reads}"
    assert box.run(script + "; rmdir out; mkdir out; echo toy > out/a; mkdir -p ~/.cache/torch/hub")[0] == 0
    assert (box.refusals, box.sandbox.close()) == ([], [])
    assert Path(".git/index").read_bytes() == index and os.listdir("out") == []
    assert (box.root / "home/.cache/torch/hub").is_dir()


def test_a_data_set_cached_after_a_pass_was_cut_short_is_removed(box):
    box = box()
    cache = box.root / "home/.cache/huggingface/datasets"
    box.run(f"mkdir -p {cache}/whole; echo > {cache}/whole/a")
    box.run(f"mkdir {cache}/short; echo > {cache}/short/a", cut_at=time.time())
    assert box.sandbox.close() == [] and [path.name for path in cache.rglob("*")] == ["whole", "a"]


@pytest.mark.parametrize("overlay", [True, False])
def test_the_next_run_finds_the_files_as_they_were_kept_and_after_a_reset_only_downloads(box, overlay):
    box, ready = box(overlay=overlay), Path("../ready")
    saves = "echo {0} > out/last; echo {0} > out/{0}; echo {0} > $TMPDIR/a"
    first = f"mkdir data out; touch -d 2001-01-01 data/a out/config; {saves.format(1)}; {'rm -r old;' * overlay}"
    box.start(f"{first} mkdir {ready}; read _ || true; {saves.format(2)}; rm out/1")
    box.serve_until(ready.exists)
    box.sandbox.keep(trained_at := time.time() - 100)
    assert box.finish()[0] == 0
    assert box.run("cat out/last $TMPDIR/a; ls out; echo 3 > out/last") == (0, ["1", "1", "1", "config", "last"])
    assert box.run("test -e old")[0] == overlay
    assert box.sandbox.reset(trained_at)
    assert box.run("ls . data $TMPDIR | grep -v :") == (0, ["data", "last.pt", "old", "runs", "a"])
    assert box.sandbox.close() == [] and not os.path.exists("data")


def test_a_tree_is_a_download_if_all_its_files_are_older_than_training():
    files = {"/data/a/1": 1, "/data/2": 2, "/out/config": 1, "/out/last": 9, "/weights": 1, "/log": 9}
    kept = downloads(files, {"/data", "/data/a", "/out", "/empty"}, 5)
    assert kept == {"/data", "/data/a", "/data/a/1", "/data/2", "/weights"}


def test_a_cache_variable_cannot_free_the_project_or_all_of_a_disk():
    folders = cache_folders({"HF_HOME": "/scratch", "HF_HUB_CACHE": "/scratch/me"}, "/scratch/me/project")
    assert "/scratch/hub" in folders and not {"/scratch", "/scratch/me"} & set(folders)


@pytest.mark.parametrize("variable", ["TRANSFORMERS_CACHE", "HF_DATASETS_CACHE", "TRITON_CACHE_DIR"])
def test_runs_in_a_folder_that_a_cache_variable_names_are_guarded(box, monkeypatch, tmp_path, variable):
    monkeypatch.setenv(variable, str(tmp_path / "runs"))
    box = box()
    assert box.run("cd runs; mkdir models--a; echo toy > new.pt; echo toy > last.pt")[0]
    assert (box.refusals, box.sandbox.close()) == (["runs/last.pt"], [])
    assert Path("runs/last.pt").read_text() == "real" and not Path("runs/new.pt").exists()
    assert Path("runs/models--a").exists() == (variable == "TRANSFORMERS_CACHE")
