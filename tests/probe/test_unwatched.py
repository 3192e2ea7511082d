"""No verdict rests on a probe that is not there."""

import os

import pytest
from harness import until

SILENT = 'wait_for("go")'
WITHOUT_PROBE = "import os, time, torch\nwhile not os.path.exists('go'): time.sleep(0.01)"


def with_failing_probe(lab, *flags):
    """A site's own customisation runs just before the probe starts."""
    lab.write("import fcntl\ndel fcntl.F_DUPFD_CLOEXEC", "site/sitecustomize.py")
    return lab.plain(SILENT, *flags, env={"PYTHONPATH": str(lab.folder / "site")})


def test_a_rank_whose_probe_failed_is_named_once_and_never_judged_as_hanging(lab):
    job = with_failing_probe(lab, "--hang-timeout", 0.1)
    until(lambda: "is unwatched" in job.err)
    watched = lab.write("import time\ntime.sleep(1000)", "watched.py")
    lab.start("--hang-timeout", 2, watched).expect("hang")  # by now the first job is long past its limit
    lab.touch("go")
    (warning,) = job.expect("ok").report["warnings"]
    assert "probe failed to start with AttributeError" in warning


def test_a_silent_program_that_is_no_python_is_not_judged_as_hanging(lab):
    os.mkfifo(lab.folder / "pipe")
    job = lab.start("--hang-timeout", 0.5, "--no-python", "sh", "-c", "read word < pipe")
    until(lambda: "no Python with the probe" in job.err)
    (lab.folder / "pipe").write_text("go\n")
    job.expect("ok")


@pytest.mark.parametrize(
    "flags",
    [["--strict"], ["--require", "replicas_differ"], ["--max-steps", 3], ["--smoke"], ["--check", "all"]],
    ids=lambda flags: flags[0],
)
def test_flags_that_need_the_probe_fail_at_once(lab, flags):
    with_failing_probe(lab, *flags).expect("finding", None, "is unwatched", "cannot work without the probe", code=66)


@pytest.mark.parametrize(
    "command",
    [
        ["python", "-I"],
        ["sh", "-c", 'python -c pass; python -I "$0"; true'],
        ["python", "-c", "import os, sys; os.execv(sys.executable, [sys.executable, '-I', sys.argv[1]])"],
    ],
    ids=["at once", "after another Python", "by exec"],
)
def test_a_python_that_ignores_the_probe_fails_a_strict_job(lab, command):
    job = lab.start("--strict", "--no-python", *command, lab.write(WITHOUT_PROBE))
    job.expect("finding", [0], "has loaded torch without the probe", code=66)


def test_a_program_that_ends_unseen_passes_only_an_ordinary_job(lab):
    assert not lab.start("--no-python", "true").expect("ok").report["warnings"]
    lab.start("--strict", "--no-python", "true").expect("finding", [0], "no Python with the probe", code=66)


def test_a_rank_that_closes_all_descriptors_passes_a_strict_job(lab):
    script = lab.write("import os, time, torch\nprint()\nos.closerange(3, 4096)\ntime.sleep(3)  # several looks")
    assert "unwatched" not in lab.start("--strict", script).expect("ok").err


def test_a_short_python_beside_the_training_does_not_end_the_watch(lab):
    script = """
        import time, torch
        torch.nn.Linear(1, 1)(torch.ones(1)).backward()
        open("trained", "w").write("go\\n")
        time.sleep(1000)
    """
    os.mkfifo(lab.folder / "trained")
    wrapper = 'python "$0" & read word < trained; python -c pass; wait'
    job = lab.start("--hang-timeout", 5, "--no-python", "sh", "-c", wrapper, lab.write(script))
    assert "unwatched" not in job.expect("hang").err


def test_a_tool_without_the_probe_may_follow_a_watched_training(lab):
    training = lab.write("import torch\ntorch.nn.Linear(1, 1)(torch.ones(1)).backward()")
    wrapper = 'python "$0"; python -I -c "import time, torch; time.sleep(2)"'
    assert "unwatched" not in lab.start("--strict", "--no-python", "sh", "-c", wrapper, training).expect("ok").err
