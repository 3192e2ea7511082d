"""A script or a command?"""

import sys

import pytest

from ddplaunch.cli.first_word import command_in, with_python_as_flag

pytestmark = pytest.mark.fast
FILES = {
    "train.py": "#!/bin/sh",
    "trainer": "#!/usr/bin/env python3",
    "installed": "#!/bin/sh\n'''exec' /long/python \"$0\" \"$@\"",
    "bare": "print()",
    "run.sh": "echo",
    "submit": "#!/bin/bash -e\n",
    "env/config.json": "",
    "ls/__main__.py": "",
    "test.py": "",
}


@pytest.mark.parametrize(
    ("words", "given", "command"),
    [
        *((word, {}, "") for word in ("train.py", "trainer", "installed", "bare", "ls", "test", "ps", "missing")),
        ("run.sh 8", {}, "bash ./run.sh 8"),
        ("submit", {}, "/bin/bash -e ./submit"),
        ("/bin/sh -c x", {}, "/bin/sh -c x"),
        ("env A=1 torchrun", {}, "env A=1 torchrun"),  # a folder of that name is no script
        ("python train.py", {}, "python train.py"),
        ("python train.py", {"nproc": 8}, ""),
        ("python -m torch.distributed.run", {"nproc": 8}, "python -m torch.distributed.run"),
        ("python -u -m accelerate.commands.launch", {"nproc": 8}, "python -u -m accelerate.commands.launch"),
        ("python bin/torchrun", {"nproc": 8}, "python bin/torchrun"),
        ("bash run.sh", {"no_python": True}, ""),
        ("env", {"module": True}, ""),
        ("run.sh", {"python": "bash"}, ""),
    ],
)
def test_what_the_first_word_is(tmp_path, monkeypatch, words, given, command):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("shutil.which", lambda name: name != "missing")
    flags = dict.fromkeys(("module", "no_python", "run_path", "python")) | given
    assert command_in(flags, words.split(), has_nproc="nproc" in given) == command.split()


@pytest.mark.parametrize(
    ("words", "given", "changes", "left"),
    [
        ("python3.12 -u train.py -u", {}, {"python": "python3.12"}, "train.py -u"),
        ("env/bin/python -m pkg.train", {}, {"python": "env/bin/python", "module": True}, "pkg.train"),
        ("python -O train.py", {}, {"no_python": True}, "python -O train.py"),
        ("python train.py", {"no_python": True}, {}, "python train.py"),
        ("python_train", {}, {}, "python_train"),
    ],
)
def test_a_leading_python_names_the_interpreter(monkeypatch, words, given, changes, left):
    monkeypatch.setattr("shutil.which", lambda name: name)
    flags = dict.fromkeys(("module", "no_python", "run_path", "python")) | given
    assert with_python_as_flag(flags, words.split()) == (flags | changes, left.split())


@pytest.mark.parametrize("python", [["python"], [sys.executable, "-u"], ["python", "-O"]])
def test_nproc_before_python_gives_watched_ranks(lab, python):
    script = lab.write("import os\n1 / (int(os.environ['RANK']) - 1)")
    lab.start("--nproc", 2, *python, script).expect("crash", [1], "ZeroDivisionError", "train.py:2")
