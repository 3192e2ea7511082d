"""ddplaunch in front of a command that starts the ranks itself."""

import json
import os
import signal
import sys

import pytest
from harness import DDP, PLAIN, TORCHRUN, free_port, until

LAUNCH = "torchrun --standalone --nproc-per-node 2"
DUMP = """
import json
state = {"argv": sys.argv, "env": dict(os.environ), "cwd": os.getcwd(), "umask": os.umask(0), "path": sys.path}
json.dump(state, open(f"{os.environ['OUT']}{RANK}.json", "w"))
"""
SKIPS = """
for step in range(30):
    loss = loss_of()
    if RANK == 1 and step == 9: continue
    update(loss)
dist.barrier()
"""
SAVES_AT_A_SIGNAL = """
def save(*_):
    time.sleep(0.5)  # longer than subprocess.run gives its child after Ctrl-C
    open(f"saved{RANK}", "w").close()
    os._exit(0)
signal.signal(signal.SIGINT, save)
signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGUSR1, lambda *_: open(f"warned{RANK}", "a").write("x"))
ready()
wait_for("never")
"""


def test_the_ranks_get_what_they_would_without_us(lab):
    lab.write(DUMP, "tools/train.py", PLAIN)
    flags = f"--nproc_per_node 2 --master_port {free_port()} --max_restarts 2 --role trainer --log_dir logs -t 1"
    lab.write(
        f"cd tools; umask 027; export OWN=1\nPYTHONPATH=src:$PYTHONPATH python -m torch.distributed.launch {flags} "
        "train.py -- --lr 'a b' '$$' -m",
        "run.sh",
    )
    alone = lab.start("run.sh", launcher=["bash"], env={"OUT": "alone"}).wait()
    lab.start("--hang-timeout", "10m", "bash", "run.sh", env={"OUT": "taken"}).expect("ok")
    assert alone.code == 0, alone.err
    for rank in range(2):
        theirs, ours = (json.loads(lab.read(f"tools/{name}{rank}.json")) for name in ("alone", "taken"))
        for state in (theirs, ours):
            for name in ("OUT", "DDPLAUNCH_REPORT", "TORCHELASTIC_ERROR_FILE", "_DDPLAUNCH_JOB"):
                state["env"].pop(name, None)
        assert ours == theirs
    assert len(list(lab.folder.glob("tools/logs/*/attempt_0/1/stdout.log"))) == 2


def test_a_failure_reaches_the_tool_and_is_the_last_thing_shown(lab):
    lab.write(SKIPS, preamble=DDP)
    lab.write("open('second', 'w')", "second.py")
    tool = """
        import sys
        from torch.distributed import run
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
        try:
            run.main("--standalone --nproc-per-node 2 train.py".split())
        except ChildFailedError as error:
            print("CAUGHT", error.get_first_failure()[1].exitcode, file=sys.stderr)
        run.main(["second.py"])
        print("TOOL ENDS", file=sys.stderr)
    """
    job = lab.start("python", lab.write(tool, "tool.py")).expect("desync", [1], "skipped a backward pass", "train.py:")
    assert "CAUGHT 70" in job.err and "TOOL ENDS" in job.err and "TOOL ENDS" not in job.screen
    assert (lab.folder / "second").exists()
    assert job.report["command"] == ["ddplaunch", "python", "tool.py"]


def test_the_launchers_restarts_hold_and_a_job_in_the_background_is_waited_for(lab):
    lab.write("sys.exit(3 if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0' else 0)", preamble=PLAIN)
    job = lab.start(lab.write("nohup torchrun --max-restarts 1 train.py &", "run.sh")).expect("ok")
    assert [attempt["verdict"]["kind"] for attempt in job.report["attempts"]] == ["crash", "ok"]


def test_a_flag_that_contradicts_the_launcher_names_both(lab):
    job = lab.run("--nproc", 3, *LAUNCH.split(), lab.write("open('ran', 'w')"))
    assert (
        job.code == 2 and job.err.count("ddplaunch:") == 1 and "--nproc 3 contradicts" in job.err and "for 2" in job.err
    )
    assert not (lab.folder / "ran").exists()


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_nothing_and_lets_the_ranks_save(lab, signum, tmp_path_factory):
    lab.write(SAVES_AT_A_SIGNAL, preamble=PLAIN)
    lab.write(f"import subprocess; subprocess.run({LAUNCH.split()} + ['train.py'])", "tool.py")
    lab.write("setsid sleep 1000 &\npython tool.py\ntouch went_on", "run.sh")
    scratch = tmp_path_factory.mktemp("t")
    job = lab.start("bash", "run.sh", env={"TMPDIR": str(scratch)})
    lab.await_ready()
    job.process.send_signal(signal.SIGUSR1)
    until(lambda: (lab.folder / "warned0").exists() and (lab.folder / "warned1").exists())
    os.killpg(job.process.pid, signum)
    if signum != signal.SIGKILL:
        job.expect("interrupted", code=128 + signum)
        assert (lab.folder / "saved0").exists() and (lab.folder / "saved1").exists()
    job.wait()
    until(lambda: not lab.processes())
    assert not (lab.folder / "went_on").exists() and not list(scratch.glob("ddplaunch-*"))


@pytest.mark.fast
def test_ctrl_c_reaches_jobs_side_by_side_in_the_background(lab):
    lab.write("open(f'ready{sys.argv[1]}', 'w'); wait_for('never')", preamble=PLAIN)
    job = lab.start(lab.write("ddplaunch train.py 0 & ddplaunch train.py 1 & wait", "run.sh"))
    lab.await_ready()
    job.process.send_signal(signal.SIGINT)
    job.expect("interrupted", code=130)
    assert not lab.processes()


def test_a_script_that_stops_its_own_job_keeps_its_exit_code(lab):
    lab.write("ready(); wait_for('never')", preamble=PLAIN)
    lab.write("torchrun --standalone train.py &\nuntil [ -e ready0 ]; do sleep 0.1; done\nkill $!", "run.sh")
    lab.start("bash", "run.sh").expect("ok", [], "stopped 1 job")


def test_two_nodes_have_one_verdict(lab):
    lab.write("ready(); sys.exit(7) if RANK else wait_for('never')", preamble=PLAIN)
    words = [TORCHRUN, "--nnodes", 2, "--master-port", free_port(), "--node-rank"]
    for job in [lab.start("python", *words, node, "train.py") for node in range(2)]:
        job.expect("crash", [1], code=7)


def test_a_function_is_left_to_torch(lab):
    tool = """
        from torch.distributed.launcher import LaunchConfig, elastic_launch
        def double(x): return 2 * x
        config = LaunchConfig(1, 1, 1, rdzv_backend="c10d", rdzv_endpoint="localhost:0", start_method="fork")
        print(elastic_launch(config, double)(21))
    """
    job = lab.start("python", lab.write(tool)).expect("ok", [], "a Python function, double", "left to torch")
    assert job.out == "{0: 42}\n"


def test_ranks_that_got_past_us_are_named_and_fail_a_strict_job(lab):
    lab.write("wait_for('never')", preamble=PLAIN)
    job = lab.start("--strict", lab.write(f"PYTHONPATH=src {LAUNCH} train.py", "run.sh"))
    job.expect("finding", [], "unwatched", "PYTHONPATH=yours:$PYTHONPATH", f"ddplaunch {LAUNCH} train.py", code=66)
    assert not lab.processes()


def test_a_script_that_trains_by_itself_runs_and_gets_the_command_that_watches_it(lab):
    lab.write("import torch\nfor _ in range(2): torch.ones(1, requires_grad=True).backward()\nprint('trained')")
    job = lab.start("python", "train.py", "--api-key", "hunter2")
    job.expect("ok", [], "unwatched", "ddplaunch --nproc 1 train.py --api-key")
    assert job.out == "trained\n" and "hunter2" not in job.err


def test_a_script_that_has_emptied_its_arguments_still_trains(lab):
    lab.write("import sys, torch\nsys.argv = []\ntorch.ones(1, requires_grad=True).backward()\nprint('trained')")
    assert lab.start("python", "train.py").expect("ok", [], "unwatched").out == "trained\n"


def test_a_rank_that_starts_a_launcher_is_told_what_to_run(lab):
    lab.write("wait_for('never')", preamble=PLAIN)
    job = lab.start("--strict", "--no-python", "bash", lab.write(f"{LAUNCH} train.py", "run.sh"))
    job.expect("finding", [0], "has started a launcher", "ddplaunch bash run.sh", code=66)


@pytest.mark.fast
def test_a_command_without_ranks_keeps_its_code_and_its_streams(lab):
    lab.write("word", "input")
    with open(lab.folder / "input") as stdin:
        assert lab.start("cat", stdin=stdin).expect("ok", [], "unwatched").out == "word"
    lab.start("sh", "-c", "exit 9").expect("crash", [], "exited with code 9", code=9)
    lab.start("--strict", "true").expect("finding", [], "no ranks", code=66)
    assert lab.run("--dry-run", "touch", "ran").code == 0 and not (lab.folder / "ran").exists()


@pytest.mark.fast
def test_a_script_may_run_ddplaunch_itself_and_try_again(lab):
    lab.write("sys.exit(0 if os.path.exists('ready0') else ready() or 5)", preamble=PLAIN)
    lab.write("until ddplaunch --nproc 1 train.py; do :; done", "run.sh")
    assert "unwatched" not in lab.start("--name", "outer", "run.sh").expect("ok").err
    assert lab.jobs[-1].report["name"] == "outer"


@pytest.mark.fast
def test_deepspeeds_node_launcher_is_replaced_before_it_is_imported(lab):
    lab.write(DUMP, preamble=PLAIN)
    two_gpus = "--world_info=eyJsb2NhbGhvc3QiOiBbMiwgM119"  # {"localhost": [2, 3]}
    words = ["-u", "-m", "deepspeed.launcher.launch", two_gpus, f"--master_port={free_port()}", "train.py", "--module"]
    lab.start(sys.executable, *words, env={"OUT": "rank"}).expect("ok")
    state = json.loads(lab.read("rank1.json"))
    assert state["argv"] == ["train.py", "--local_rank=1", "--module"]
    assert (state["env"]["CUDA_VISIBLE_DEVICES"], state["env"]["LOCAL_SIZE"]) == ("2,3", "2")
    assert not [name for name in state["env"] if name.startswith(("TORCHELASTIC", "OMP_", "ROLE_"))]
