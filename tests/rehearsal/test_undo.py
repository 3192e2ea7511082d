"""Whatever a script does to files, the undo log brings back those that were there."""

import contextlib
import os
import random
import shutil
import sqlite3
import subprocess
import traceback

import pytest

from ddplaunch.keeping.undo import UndoLog
from ddplaunch.rehearsal.spared_files import SparedFiles

pytestmark = pytest.mark.fast
NAMES = ["a", "b", "link", "file", "new", "a/m", "b/m", "link/m", "new/m", "a/sub", "a/sub/m"]
ACTIONS = [
    lambda one, _: open(one, "w").close(),
    lambda one, _: print("more", file=open(one, "a"), flush=True),  # noqa: SIM115
    lambda one, _: os.remove(one),
    lambda one, _: os.mkdir(one),
    lambda one, _: shutil.rmtree(one),
    lambda one, other: (shutil.rmtree(one), os.symlink(os.path.abspath(other), one)),
    lambda one, _: (os.remove(one), os.mkdir(one)),
    *(os.replace, os.link, os.symlink, shutil.copyfile),
]


def contents(folder):
    paths = (os.path.join(parent, name) for parent, folders, files in os.walk(folder) for name in (*folders, *files))
    return {
        path: ("to", os.readlink(path)) if os.path.islink(path) else os.path.isdir(path) or open(path, "rb").read()
        for path in paths
    }


def rehearse(folder, script, *, removes_new=True):
    """In a fork, since an audit hook cannot be taken out."""
    work, log = folder / "work", str(folder / "undo")
    for name in ("a/m", "a/sub/m", "b/m", "file"):
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_bytes(b"\x80torch " + name.encode())
    (work / "a/notes").write_text("no checkpoint")
    (work / "link").symlink_to("b")
    before = contents(work)
    if not (child := os.fork()):
        try:
            os.chdir(work)
            files = SparedFiles(log, [log])
            files.is_training = True
            files.listen()
            script()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert not UndoLog(log).undo(removes_new=removes_new).stuck
    return before, contents(work)


def test_random_changes_are_undone(tmp_path):
    for seed in range(300):

        def script(draw=random.Random(seed)):  # noqa: B008
            for _ in range(12):
                try:
                    draw.choice(ACTIONS)(*draw.sample(NAMES, 2))
                except OSError:
                    continue

        before, after = rehearse(tmp_path / str(seed), script)
        assert after == before, seed


@pytest.mark.parametrize(
    ("command", "folder"), [("rm -rf a", None), ("rm -f m*", "b"), ("cp ../b/m .", "a"), ("ln -sfn a link", None)]
)
def test_what_a_command_names_is_kept(tmp_path, command, folder):
    before, after = rehearse(tmp_path, lambda: subprocess.run(command, shell=True, check=True, cwd=folder))
    assert after == before


@pytest.mark.parametrize("name", ["runs.db", "file:runs.db?mode=rw"])
def test_a_database_comes_back_without_the_rehearsals_journal(tmp_path, name):
    (tmp_path / "work").mkdir()
    with contextlib.closing(sqlite3.connect(tmp_path / "work/runs.db")) as database:
        database.executescript("pragma journal_mode=wal; create table runs(name)")

    def script():
        database = sqlite3.connect(name, uri=True)
        database.executescript("insert into runs values ('toy')")
        os._exit(0)  # as a stopped rank does, with the database open

    before, after = rehearse(tmp_path, script, removes_new=False)
    assert after == before
