"""Each script in odd/ is healthy. It must give the same exit code, output and files under torchrun and ddplaunch."""

import multiprocessing
import os
import re

import pytest
from harness import LIMIT, ROOT

SCRIPTS = sorted((ROOT / "tests/odd").glob("*.py"))


def torchrun(words, folder, env):
    from torch.distributed.run import main

    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    for fd, path in enumerate([os.devnull, f"{folder}.out", f"{folder}.err"]):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), fd)
    main(words)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def command_for(script):
    ranks = re.search(r"^# ranks: (\d+)", script.read_text(), re.MULTILINE)
    return ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks[1] if ranks else "2", str(script)]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_it_goes_as_under_torchrun(lab, script):
    words = command_for(script)
    ours, theirs = lab.folder / "ours", lab.folder / "theirs"
    ours.mkdir(), theirs.mkdir()
    # The real torchrun, forked from a process that has imported it, which saves seconds for each script.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed.run", "pytest"])
    reference = context.Process(target=torchrun, args=[words, theirs, lab.env])
    reference.start()
    job = lab.start(*words, cwd=ours).wait()
    reference.join(LIMIT)
    assert reference.exitcode == 0, lab.read("theirs.err")
    job.expect("ok")
    assert job.out or files_in(ours)
    assert sorted(job.out.splitlines()) == sorted(lab.read("theirs.out").splitlines()), job.err
    for copy in ours.glob("before-nan-*.kept"):  # made before a sweep's NaN trial overwrites a good checkpoint
        assert copy.name in job.screen
        copy.unlink()
    assert files_in(ours) == files_in(theirs)
