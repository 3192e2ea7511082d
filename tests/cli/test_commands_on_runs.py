import json
import os
import signal
import stat
import subprocess

import pytest
from harness import DDP, PLAIN, TORCHRUN, needs_py_spy, until
from terminal import Terminal

from ddplaunch.protocol.control import Request
from ddplaunch.render.top import sparkline
from ddplaunch.runs import records

WAITING = "ready(); wait_for('go')"


def as_json(lab, *words):
    return json.loads(lab.run(*words, "--json").out)


def test_ps_stop_and_report(lab):
    assert "no job of yours" in lab.run("stop").err
    code = "__import__('ddplaunch').beat(); print('hello [red]', RANK); ready(); time.sleep(1000)"
    first = lab.plain(code, env={"API_TOKEN": "hush-hush"})
    lab.await_ready()
    (row,) = until(lambda: [row for row in as_json(lab, "ps") if row["step"] == 1])
    assert (row["state"], row["verdict"]) == ("running", None)
    second = lab.start(lab.write("import time; time.sleep(1000)", "other.py"), "[/bold]")
    until(lambda: [row["state"] for row in as_json(lab, "ps")] == ["running"] * 2)
    ambiguous = lab.run("stop")
    assert ambiguous.code == 2 and row["run_id"] in ambiguous.err
    assert lab.run("stop", row["run_id"][:5].upper()).code == 0
    first.expect("interrupted", code=143)
    assert as_json(lab, "report") == first.report
    assert lab.run("report", row["run_id"], "--log", 1).out == "hello [red] 1\n"
    second.process.kill()
    second.wait()
    table = lab.run("ps").out
    assert all(text in table for text in ("lost", "interrupted", "other.py '[/bold]'"))
    assert not any(b"hush-hush" in path.read_bytes() for path in (lab.folder / "state").rglob("*") if path.is_file())
    until(lambda: not lab.processes())


@pytest.mark.fast
def test_the_socket_and_the_record_are_the_owners_alone(lab):
    job = lab.plain(WAITING)
    lab.await_ready()
    (info,) = (lab.folder / "state").rglob("run.json")
    socket = json.loads(info.read_text())["socket"]
    assert [stat.S_IMODE(os.stat(path).st_mode) for path in (socket, os.path.dirname(socket), info.parent)] == [
        0o600,
        0o700,
        0o700,
    ]
    lab.touch("go")
    job.expect("ok")


def test_a_past_runs_stacks(lab):
    code = """
        def stuck(): time.sleep(1000)
        ready()
        while not os.path.exists(f"ready{1 - RANK}"):  # a rank that fell silent much sooner would be named alone
            print("waiting")
            time.sleep(0.1)
        stuck()
    """
    lab.plain(code, "--hang-timeout", 3).expect("hang", [0, 1])
    shown = lab.run("report", "--stacks").out
    assert shown.startswith("ddplaunch: hang") and "ranks 0-1\n  main thread" in shown and "in stuck" in shown


@pytest.mark.fast
def test_a_crashs_stack_is_kept(lab):
    lab.plain("def fail(): 1 / 0\nfail()", n=1).expect("crash", [0])
    assert f"{lab.line('def fail')} in fail" in lab.run("report", "--stacks").out


@pytest.mark.fast
def test_a_suspended_job_is_called_so_and_can_be_stopped(lab):
    job = lab.plain(WAITING)
    lab.await_ready()
    job.process.send_signal(signal.SIGSTOP)
    until(lambda: as_json(lab, "ps")[0]["state"] == "suspended")
    assert "is suspended" in lab.run("stacks").err and "suspended" in lab.run("top").out
    assert lab.run("stop").code == 0
    job.expect("interrupted", code=143)


@pytest.mark.fast
def test_ps_into_a_pipe_that_takes_only_ascii(lab):
    lab.run(lab.write(""), "Größe")
    listed = lab.run("ps", env={"PYTHONIOENCODING": "ascii"})
    assert listed.code == 0 and "Gr??e" in listed.out and " \n" not in listed.out


@pytest.mark.fast
def test_a_narrow_top_keeps_the_state(lab):
    lab.plain(WAITING)
    lab.await_ready()
    assert Terminal(lab, ["top", "--once"], columns=40).wait().lines[1].split() == ["RANK", "STEP", "LOSS", "STATE"]


def test_an_earlier_attempts_verdict(lab):
    lab.plain("sys.exit(7 - int(os.environ['TORCHELASTIC_RESTART_COUNT']))", "--max-restarts", 1, n=1).wait()
    assert "code 7" in lab.run("report", "--attempt", 0).out and "code 6" in lab.run("report", "--attempt", 1).out
    assert as_json(lab, "report", "--attempt", 0)["verdict"]["exit_code"] == 7
    assert "no attempt 2; it has 0-1" in lab.run("report", "--attempt", 2).err


@pytest.mark.fast
@needs_py_spy
def test_stacks_see_into_a_rank_that_holds_the_gil(lab):
    job = lab.plain("def held(): ready(); __import__('ctypes').PyDLL(None).sleep(1000)\nheld()", n=1)
    lab.await_ready(1)
    until(lambda: "GIL" in (out := lab.run("stacks").out) and f"{lab.line('def held')} in held" in out)
    assert job.process.poll() is None


def test_stacks_are_grouped_and_200_calls_disturb_nothing(lab):
    from ddplaunch.cli.commands.jobs import ask

    job = lab.ddp(
        """
        import concurrent.futures, itertools
        def result():
            def part(seed):
                matrix = torch.rand(30, 30, generator=torch.Generator().manual_seed(seed))
                return sum((matrix @ matrix).sum().item() for _ in range(20))
            with concurrent.futures.ThreadPoolExecutor(4) as pool:
                return list(pool.map(part, range(8)))
        expected = result()
        ready()
        while RANK == 1 and not os.path.exists("go"):
            assert result() == expected
        dist.barrier()
    """,
        n=3,
    )
    lab.await_ready(3)
    until(lambda: [group["ranks"] for group in as_json(lab, "stacks")] == [[1], [0, 2]])
    assert f"{lab.line('dist.barrier()')}  dist.barrier()" in lab.run("stacks").out
    record = records.RunRecord.load(next((lab.folder / "state").rglob("run.json")).parent)
    assert all(ask(record, Request("stacks"), timeout=30).ranks for _ in range(200))
    lab.touch("go")
    job.expect("ok")


@pytest.mark.parametrize("env", [{}, {"NO_COLOR": "1"}], ids=["colour", "no colour"])
def test_top_marks_the_straggler_at_80_columns(lab, env):
    lab.write("while True:\n    time.sleep(0.1 * (RANK == 1))\n    update(loss_of())\n    ready()", preamble=DDP)
    job = lab.start("--nproc", 3, "train.py")
    lab.await_ready(3)
    top = Terminal(lab, ["top"], env=env)
    top.see("Rank 1 is a straggler")
    top.type("q")
    assert top.wait().code == 0
    assert top.lines[1].split() == ["RANK", "STEP", "STEP/S", "LOSS", "TREND", "DATA", "WAIT", "CPU", "MEM", "STATE"]
    assert [line.split()[0] for line in top.lines[2:5]] == ["0", "1", "2"] and "…" not in top.err
    assert (b"\x1b[33m" in top.raw) == (not env)
    table = Terminal(lab, ["ps"], env=env).wait()
    assert table.lines[-1].endswith("--nproc 3 train.py") and (b"\x1b[" in table.raw) == (not env)
    lab.run("stop")
    job.expect("interrupted", code=143)


def test_sparkline():
    assert sparkline([9, 0, 7, None, 3], 4) == "▁█!▄"


def test_clean_ends_torchruns_leftovers_only_once_confirmed_and_no_live_job(lab):
    code = """
        if os.fork() == 0:  # a daemon, which is an orphan even while its job lives
            os.fork() and os._exit(0)
        else:
            open(f"pid{sys.argv[1]}", "w").write(str(os.getpid()))
        time.sleep(1000)
    """
    lab.write(code, preamble=PLAIN)
    # In a pid namespace, so that no process but this test's own is in reach.
    script = f"""
        {TORCHRUN} train.py dead & dead=$!
        {TORCHRUN} train.py live &
        ddplaunch train.py ours &
        until [ -s piddead -a -s pidlive -a -s pidours ]; do sleep 0.1; done
        kill -9 $dead; wait $dead
        echo n | ddplaunch clean > declined
        ddplaunch clean --json > listed
        echo y | ddplaunch clean > confirmed
        ddplaunch clean > after
        kill -0 $(cat pidlive) $(cat pidours)
    """
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("no pid namespaces here")
    assert lab.run("-c", script, launcher=[*unshare, "bash"]).code == 0
    assert "Nothing was ended" in lab.read("declined")
    assert [found["command"][-1] for found in json.loads(lab.read("listed"))["leftovers"]] == ["dead"] * 2
    assert "Ended 2 processes" in lab.read("confirmed") and lab.read("after") == "No leftover ranks.\n"
