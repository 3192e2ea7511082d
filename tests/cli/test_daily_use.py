"""Being told of a job, restarting it with other arguments, and finding it again."""

import json

import pytest
from harness import PLAIN, until
from terminal import Terminal

from ddplaunch.console.last_states import LastStates
from ddplaunch.render.command_lines import short_command
from ddplaunch.runs.logs import LogReader

LISTENER = """
    import json, os, sys
    with open("heard", "a") as file:
        print(json.dumps([os.environ["DDPLAUNCH_EVENT"], os.environ["DDPLAUNCH_SUMMARY"], json.load(sys.stdin), sys.argv[1:]]), file=file)
"""


@pytest.mark.fast
def test_notify_hears_of_a_restart_and_of_the_end_as_data(lab):
    command = f"python {lab.write(LISTENER, 'listen.py')} '$(touch hacked)' ; touch hacked"
    code = "raise type('$(touch hacked)`touch hacked`', (Exception,), {})('a\\nb\\0')"
    job = lab.plain(code, "--notify", command, "--max-restarts", 1, "--name", "night", n=1).expect("crash", code=1)
    heard = {event: rest for event, *rest in map(json.loads, lab.read("heard").splitlines())}
    summary, report, arguments = heard.pop("end")
    assert report == job.report and summary.startswith("night on ") and "$(touch hacked)" in summary
    assert arguments == ["$(touch hacked)", ";", "touch", "hacked"] and not (lab.folder / "hacked").exists()
    assert list(heard) == ["restart"] and heard["restart"][1]["verdict"]["kind"] == "crash"


@pytest.mark.fast
@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("sh -c 'echo no route >&2; exit 7'", "exited with code 7: no route"),
        ("no-such-program", "could not be run"),
        ("sh -c 'sleep 999; true'", "was killed after 15s"),
    ],
)
def test_a_bad_notify_command_is_only_a_warning(lab, command, says):
    assert says in lab.plain("sys.exit(3)", "--notify", command).expect("crash", code=3).err


@pytest.mark.parametrize(("flags", "warns"), [([], True), (["--restart-args", "--resume 'last one.pt'"], False)])
def test_a_restart_resumes_by_its_arguments_or_is_warned(lab, flags, warns):
    code = """
        torch.save({}, "config.pt")
        torch.load("pretrained.pt")
        if sys.argv[1:]:
            model.load_state_dict(torch.load(sys.argv[2]))
        update(loss_of())
        torch.save(model.state_dict(), draft := f"draft{os.getpid()}")
        os.replace(draft, "last one.pt")
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
    """
    import torch

    torch.save({}, lab.folder / "pretrained.pt")
    job = lab.ddp(code, "--max-restarts", 1, *flags, n=1).expect("ok")
    assert [finding["where"] for finding in job.report["findings"]] == [lab.line("draft :=")] * warns
    assert job.report["start"]["mode"] == "warm" and ("has begun again" in job.screen) == warns


@pytest.mark.fast
def test_a_run_is_found_by_its_name_and_its_log_is_followed_over_a_restart(lab):
    code = """
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        print("attempt", attempt, "rank", RANK)
        ready()
        wait_for("go")
        sys.exit(attempt == "0")
    """
    (lab.folder / "logs").mkdir()
    job = lab.plain(code, "--name", "Big Run", "--max-restarts", 1)
    lab.await_ready()
    follower = lab.start("logs", "big run", "--follow")
    until(lambda: "[1] attempt 0 rank 1" in follower.out)
    lab.touch("go")
    assert f"run {job.expect('ok').report['run_id']} (Big Run)" in job.err
    assert follower.wait().code == 0 and "[0] attempt 1 rank 0" in follower.out
    assert lab.run("logs", "--rank", 1, "--attempt", 0).out == "attempt 0 rank 1\n"
    assert "this node had ranks 0-1" in lab.run("logs", "--rank", 5).err
    assert "--name 'Big Run' --max-restarts 1 train.py" in lab.run("report", "Big Run").out


@pytest.mark.fast
@pytest.mark.parametrize("name", ["logs", "profile"])
def test_a_script_with_a_new_commands_name_still_runs(lab, name):
    assert lab.start(lab.write("print('mine')", name)).expect("ok").out == "mine\n"


@pytest.mark.fast
def test_ps_tells_runs_apart_at_80_columns(lab):
    lab.write("assert sys.argv[-1] != '1e-2'", preamble=PLAIN)
    for rate in ["1e-2", *["1e-3"] * 10, "1e-4"]:
        lab.run("train.py", "--data", "/a/long/path/to/the/data", "--batch-size", 64, "--lr", rate)
    lines = Terminal(lab, ["ps"]).wait().lines
    assert "--lr 1e-4" in lines[1] + lines[2] and lines[-1] == "2 older runs left out; --all shows every run."
    failed = Terminal(lab, ["ps", "--failed"]).wait().err
    assert "raised AssertionError" in failed and failed.count("finished") == 1 and "FOLDER" in failed


@pytest.mark.fast
def test_a_command_keeps_what_differs():
    one, other = (
        ["--nproc", "8", "train.py", "--config", f"configs/imagenet/resnet_{n}.yaml", "--amp"] for n in (50, 101)
    )
    assert short_command(one, [other], 99) == " ".join(one)
    assert short_command(one, [], 24) == "--nproc 8 train.py ..."
    assert "_50" in short_command(one, [other], 24) and len(short_command(one, [other], 24)) <= 24


@pytest.mark.fast
@pytest.mark.parametrize(
    ("pieces", "kept"),
    [
        ([b"a\r\n", b"b"], b"a\r\nb"),
        ([b"\r 10%", b"\r 50%", b"\r100%\n", b"next\n"], b"100%\nnext\n"),
        ([b"\r 10%", b"\r 50%"], b" 50%\n"),
        ([b"\router 0", b"\n", b"\rinner", b"\x1b[A", b"\router 1\n"], b"outer 1\n"),
        ([b"\r 10%", b"\r    \r", b"said\n", b"\r 90%\n"], b"said\n 90%\n"),
        ([b"\router 0", *(b"\n\rinner %d\x1b[A" % n for n in range(50)), b"\router 1\n"], b"outer 1\n"),
    ],
)
def test_a_log_keeps_the_last_state_of_a_bar(pieces, kept):
    states = LastStates()
    assert (b"".join(map(states.feed, pieces)) + states.close()) == kept


@pytest.mark.fast
def test_a_log_is_followed_when_it_is_renamed(tmp_path):
    path = tmp_path / "rank0.log"
    reader = LogReader(path)
    path.write_bytes(b"one\ntw")
    assert reader.read(only_whole_lines=True) == b"one\n"
    path.write_bytes(b"one\ntwo\n")
    path.rename(tmp_path / "rank0.log.1")
    path.write_bytes(b"three\n")
    assert [reader.read(), reader.read(), LogReader(path).read()] == [b"two\nthree\n", b"", b"one\ntwo\nthree\n"]
