"""A script or a command?"""

import pytest

from ddplaunch.cli.first_word import command_in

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
