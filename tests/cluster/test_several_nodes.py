"""Two and three launchers on loopback."""

import json
import signal
import socket

import pytest
from harness import DDP, PLAIN, free_port, needs_recorder, until
from terminal import Terminal

from ddplaunch.cluster import slurm
from ddplaunch.cluster.liveness import GONE, Heartbeats

SHOW = """
    names = "RANK WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_RANK ROLE_WORLD_SIZE MASTER_ADDR MASTER_PORT"
    print(*(os.environ[name] for name in names.split()))
"""
RESIZING = """
    world = os.environ["WORLD_SIZE"]
    open(f"world{world}.{RANK}", "w").close()
    wait_for("go")
"""


def static(lab, sizes, *flags, nodes=None, port=None, address="127.0.0.1"):
    shared = ["--nnodes", nodes or len(sizes), "--master-addr", address, "--master-port", port or free_port(), *flags]
    return [lab.start(*shared, "--node-rank", node, "--nproc", size, "train.py") for node, size in enumerate(sizes)]


def c10d(lab, port, nnodes, *flags, is_host=0):
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}", "--rdzv-id", "job", "--nnodes", nnodes]
    return lab.start(*meeting, "--rdzv-conf", f"is_host={is_host},last_call_timeout=1", *flags, "train.py")


def agree(jobs, *expected, **options):
    for job in jobs:
        job.expect(*expected, **options)
    for key in ("kind", "ranks", "summary", "exit_code", "hints", "victims", "hosts", "where"):
        assert all(job.verdict[key] == jobs[0].verdict[key] for job in jobs)
    return jobs[0].verdict


def await_world(lab, size):
    until(lambda: len(list(lab.folder.glob(f"world{size}.*"))) == size)
    for path in lab.folder.glob("world*"):
        path.unlink()


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def test_unequal_nodes_train_together_by_kubeflows_variables(lab):
    lab.write(SHOW + "    update(loss_of())\n    dist.barrier()", preamble=DDP)
    port, address = free_port(), "::1" if has_ipv6() else "localhost"
    shared = {"PET_NNODES": "2", "PET_MASTER_ADDR": address, "PET_MASTER_PORT": str(port)}
    jobs = [
        lab.start("train.py", env=shared | {"PET_NODE_RANK": str(n), "PET_NPROC_PER_NODE": str(n + 1)}) for n in (1, 0)
    ]
    agree(jobs, "ok")
    expected = [f"{rank} 3 {min(rank, 1)} 2 {rank} 3 {address} {port}" for rank in range(3)]
    assert sorted((jobs[0].out + jobs[1].out).splitlines()) == expected


@pytest.mark.parametrize(
    ("fault", "sizes", "kind"),
    [
        ("raise KeyError('label')", [1, 1, 1], "crash"),
        ("loss = loss * torch.nan", [1, 2], "nan"),
        pytest.param("continue", [2, 1], "desync", marks=needs_recorder),
        ("time.sleep(1000)", [2, 1], "hang"),
    ],
)
def test_one_verdict_on_every_node(lab, fault, sizes, kind):
    code = f"""
        for step in range(20):
            loss = loss_of()
            if (RANK, step) == (2, 5):
                {fault}
            update(loss)
        dist.barrier()
    """
    lab.write(code, preamble=DDP)
    verdict = agree(static(lab, sizes, *["--hang-timeout", 8] * (kind == "hang")), kind, [2])
    assert verdict["hosts"] == [f"{socket.gethostname()} (node {len(sizes) - 1})"]
    assert verdict["where"] == lab.line(fault if kind in ("crash", "hang") else "loss.backward()")


def test_a_node_that_has_finished_still_shares_the_failure(lab):
    lab.write("ready() if RANK == 0 else (wait_for('ready0'), time.sleep(1), sys.exit(7))", preamble=PLAIN)
    agree(static(lab, [1, 1]), "crash", [1], code=7)


def test_a_finished_node_leaves_and_the_one_that_it_watched_is_still_watched(lab):
    """Each node watches the next. Node 1 is silent for longer than node 2, and only node 2 is lost."""
    lab.write("RANK == 2 and wait_for('go')", preamble=PLAIN)
    judge, leaver, last = static(lab, [1, 1, 1], "--exit-barrier-timeout", 1)
    leaver.expect("ok", [], "left at its --exit-barrier-timeout")
    until(lambda: "stays past --exit-barrier-timeout" in judge.err)
    last.process.kill()
    judge.expect("node_lost", [2])
    until(lambda: not lab.processes())


@pytest.mark.torch_api
def test_the_others_train_on_after_a_finished_node_has_left(lab):
    code = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        stayers = dist.new_group([0, 1])
        dist.barrier()
        if RANK < 2:
            wait_for("go")
            dist.distributed_c10d._get_default_store().add("still there", 1)
            dist.barrier(stayers)
        dist.destroy_process_group()
    """
    lab.write(code, preamble=PLAIN)
    lab.env["TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT"] = "0"
    stayer, leaver = static(lab, [2, 1])
    leaver.expect("ok", [], "The job's verdict will be on")
    lab.touch("go")
    stayer.expect("ok", [], "every rank finished")


def test_an_elastic_job_restarts_without_the_node_that_has_left(lab):
    code = """
        print(os.environ["WORLD_SIZE"])
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and RANK == 0:
            wait_for("go")
            sys.exit(7)
    """
    lab.write(code, preamble=PLAIN)
    port, flags = free_port(), ["--max-restarts", 1, "--exit-barrier-timeout", 0]
    # Nodes are numbered by their addresses.
    host = c10d(lab, port, "1:2", *flags, "--local-addr", "127.0.0.1", "--rdzv-conf", "is_host=1,last_call_timeout=10")
    leaver = c10d(lab, port, "1:2", *flags, "--local-addr", "127.0.0.2", "--rdzv-conf", "is_host=0")
    leaver.expect("ok", [], "left at its --exit-barrier-timeout")
    lab.touch("go")
    assert host.expect("ok").out == "2\n1\n"


@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_restarts_are_job_wide_with_a_fresh_store(lab, backend):
    code = """
        count = os.environ["TORCHELASTIC_RESTART_COUNT"]
        print(count, dist.distributed_c10d._get_default_store().add(f"visits{RANK}", 1))
        dist.barrier()
        sys.exit(RANK) if count == "0" else dist.barrier()
    """
    lab.write(code, preamble=DDP)
    port, flags = free_port(), ["--max-restarts", 1]
    jobs = (
        static(lab, [1, 1], *flags) if backend == "static" else [c10d(lab, port, 2, *flags, is_host=n) for n in (1, 0)]
    )
    agree(jobs, "ok")
    assert [job.out for job in jobs] == ["0 1\n1 1\n"] * 2


@pytest.mark.parametrize(
    ("victim", "how"),
    [
        (0, "killed"),
        (1, "frozen"),
        (0, "frozen"),
        (2, "killed"),
    ],
)
def test_a_lost_node_ends_the_job(lab, victim, how):
    lab.write("ready(); time.sleep(1000)", preamble=PLAIN)
    jobs = static(lab, [1] * max(victim + 1, 2))
    lab.await_ready(len(jobs))
    lost = jobs.pop(victim)
    processes = lost.tree()
    for process in processes if how == "frozen" else processes[:1]:
        process.send_signal(signal.SIGSTOP if how == "frozen" else signal.SIGKILL)
    agree(jobs, "node_lost", [victim])
    if how == "frozen":
        for process in processes[::-1]:
            process.resume()
        lost.expect("node_lost")
    until(lambda: not lab.processes())


def signal_before_a_restart(lab, victim, signum, start):
    """The victim's launcher first."""
    code = f"""
        signal.signal(signal.SIGTERM, lambda *_: (open("stopping", "w").close(), wait_for("go"), sys.exit()))
        ready(); wait_for(f"ready{{1 - RANK}}")
        time.sleep(1000) if os.environ["NODE"] == "{victim}" else {{}}["label"]
    """
    lab.write(code, preamble=PLAIN)
    port, jobs = free_port(), []
    for node in range(2):
        lab.env["NODE"] = str(node)
        jobs.append(start(lab, port, node))
    until((lab.folder / "stopping").exists)
    jobs[victim].process.send_signal(signum)
    lab.touch("go")
    return jobs[victim], jobs[1 - victim]


def restarting_static(lab, port, node):
    meeting = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port, "--node-rank", node]
    return lab.start(*meeting, "--max-restarts", 1, "train.py")


def restarting_c10d(lab, port, node):
    return c10d(lab, port, 2, "--max-restarts", 1, is_host=int(node == 0))


def test_a_node_that_freezes_before_a_restart_is_noticed(lab):
    lost, other = signal_before_a_restart(lab, 1, signal.SIGSTOP, restarting_static)
    until(lambda: other.process.poll() is not None, 45)
    other.expect("node_lost", None, "the last attempt had ended in crash", "KeyError")
    lost.process.kill()
    until(lambda: not lab.processes())


@pytest.mark.parametrize(
    ("victim", "start"),
    [
        (1, restarting_static),
        (0, restarting_static),
        (0, restarting_c10d),
        (1, restarting_c10d),
    ],
)
def test_a_signal_between_attempts_interrupts_both_nodes(lab, victim, start):
    for job in signal_before_a_restart(lab, victim, signal.SIGTERM, start):
        job.expect("interrupted", [], "received SIGTERM", "the last attempt had ended in crash", code=143)
        assert len(job.report["attempts"]) == 1


def test_a_few_seconds_of_silence_stop_nothing(lab):
    lab.write("ready(); wait_for('go')", preamble=PLAIN)
    jobs = static(lab, [1, 1])
    lab.await_ready()
    agent = jobs[0].named("ddp-agent")
    agent.suspend()
    lab.run("6", launcher=["sleep"])
    agent.resume()
    lab.touch("go")
    agree(jobs, "ok")


def test_elastic_nodes_join_leave_and_are_lost(lab):
    lab.write(RESIZING, preamble=PLAIN)
    port = free_port()
    host = c10d(lab, port, "1:3", is_host=1)
    await_world(lab, 1)
    leaving, dying = c10d(lab, port, "1:3"), c10d(lab, port, "1:3")
    await_world(lab, 3)
    leaving.process.terminate()
    leaving.expect("interrupted", code=143)
    await_world(lab, 2)
    dying.process.kill()
    await_world(lab, 1)
    lab.touch("go")
    assert "node_lost" in [attempt["verdict"]["kind"] for attempt in host.expect("ok").report["attempts"]]


def test_gathering_shows_who_is_missing_and_turns_away_misfits(lab):
    lab.write("")
    port = free_port()
    gathered = static(lab, [1, 1], "--rdzv-id", "a", nodes=3, port=port)
    until(lambda: all("2 of 3 nodes" in job.err and "missing: 2" in job.err for job in gathered))
    for flags, says in [
        ("--node-rank 1", "node rank 1 is taken"),
        ("--node-rank 0", "node rank 0 is taken"),
        ("--node-rank 2 --nnodes 4", "has --nnodes 3, and this launcher has 4"),
        ("--node-rank 2 --rdzv-id b", "has the id 'a', and ours is 'b'"),
    ]:
        misfit = lab.run("--nnodes", 3, "--master-port", port, "--rdzv-id", "a", *flags.split(), "train.py")
        assert misfit.code == 2 and says in misfit.err and "Traceback" not in misfit.err, misfit.err
    for job in gathered:
        job.process.send_signal(signal.SIGINT)
        job.expect("interrupted", code=130)


def test_c10d_gathering(lab):
    lab.write("")
    port = free_port()
    host = c10d(lab, port, 2, is_host=1)
    until(lambda: "1 of 2 nodes" in host.err)
    assert "has --nnodes 2" in c10d(lab, port, 3).wait().err
    assert "has the id 'job'" in c10d(lab, port, 2, "--rdzv-id", "other").wait().err
    host.process.send_signal(signal.SIGINT)
    host.expect("interrupted", code=130)


def test_nodes_that_never_come(lab):
    lab.write("")
    static(lab, [1], "--rdzv-conf", "timeout=1", nodes=2)[0].expect("node_lost", [], "missing: 1")


def srun(node, nodes=2, **more):
    step = {
        "JOB_ID": 77,
        "STEP_ID": 0,
        "STEP_NUM_NODES": nodes,
        "STEP_NUM_TASKS": nodes,
        "NODEID": node,
        "STEP_NODELIST": "localhost,b",
    }
    return {f"SLURM_{name}": str(value) for name, value in (step | more).items()}


def test_under_srun_no_flags_are_needed_and_stop_ends_all_nodes(lab):
    lab.write(SHOW + "    ready(); time.sleep(1000)", preamble=PLAIN)
    job_id = free_port()
    jobs = [lab.start("train.py", env=srun(node, JOB_ID=job_id)) for node in range(2)]
    lab.await_ready()
    lab.run("stop", json.loads(lab.run("ps", "--json").out)[0]["run_id"])
    agree(jobs, "interrupted", code=143)
    assert jobs[1].out.startswith("1 2 1 2 1 2 localhost")


def test_slurm_steps(lab):
    crowded = lab.run(lab.write(""), env=srun(0, STEP_NUM_TASKS=16))
    assert crowded.code == 2 and "--ntasks-per-node=1" in crowded.err
    assert lab.run("--standalone", "train.py", env=srun(0, STEP_NUM_TASKS=16)).code == 0
    assert slurm.current_step(srun(0, PTY_PORT=1)) is slurm.current_step(srun(0, STEP_ID=0xFFFFFFFA)) is None
    assert slurm.current_step(srun(0)).port != slurm.current_step(srun(0, STEP_ID=1)).port
    assert [slurm.first_host(hosts) for hosts in ("gpu[07-09,12],b1", "a,b", "r[1-2]n[3,4]")] == ["gpu07", "a", "r1n3"]


def test_a_step_that_is_started_from_an_interactive_shell_is_one_job(lab):
    """It inherits SLURM_PTY_PORT from the shell, but unlike the shell it has no terminal."""
    command = ["-c", "SLURM_TASK_PID=$$ ddplaunch --dry-run train.py; echo over"]
    lab.write("")
    nested = lab.run(*command, launcher=["sh"], env=srun(1, PTY_PORT=1))
    shell = Terminal(lab, command, launcher=["sh"], env=srun(1, PTY_PORT=1)).wait()
    assert "WORLD_SIZE=2" in nested.out and "WORLD_SIZE=1" in shell.err


def test_our_own_deafness_is_not_a_neighbours_silence():
    heartbeats = Heartbeats()
    for now in (0, 1, 40, 41):
        heartbeats.see({1: b"5"}, now)
    assert heartbeats.silent(15, 41) == []
    for now in range(42, 56):
        heartbeats.see({1: b"5", 2: now}, now)
    assert heartbeats.silent(15, 55) == [1]


def test_a_node_that_has_said_that_it_is_gone_is_not_silent():
    heartbeats = Heartbeats()
    for now in range(20):
        heartbeats.see({1: GONE if now else b"5", 2: b"5"}, now)
    assert heartbeats.silent(15, 19) == [2]


def test_what_a_watcher_sees_on_another_node_reaches_node_0(lab):
    lab.write("import ddplaunch\nddplaunch.report(accuracy=float('nan') if RANK else 1.0)", preamble=PLAIN)
    jobs = static(lab, [1, 1])
    agree(jobs, "ok")
    assert [(finding["kind"], finding["ranks"]) for finding in jobs[0].report["findings"]] == [("nan_metric", [1])]


def test_replicas_are_compared_between_nodes(lab):
    lab.write("for step in range(10**9): update(model.module(torch.randn(2, 4)).square().mean())", preamble=DDP)
    jobs = static(lab, [1, 1], "--max-steps", 20, "--strict")
    agree(jobs, "finding", [0, 1], "trained different models", code=66)


def test_commands_see_the_whole_job_from_any_node_and_one_node_notifies(lab):
    lab.write("secret = 'swordfish'.upper()\nready()\nwait_for('go')", preamble=PLAIN)
    port, flags = free_port(), ["--nnodes", 2, "--nproc", 2, "--notify", "sh -c 'echo $DDPLAUNCH_EVENT >> notified'"]
    jobs = [
        lab.start(*flags, "--master-port", port, "--node-rank", node, "--name", f"node{node}", "train.py")
        for node in (0, 1)
    ]
    lab.await_ready(4)
    top = json.loads(lab.run("top", "node1", "--json").out)["ranks"]
    assert [(row["rank"], row["is_remote"]) for row in top] == [(0, True), (1, True), (2, False), (3, False)]
    assert all(row["memory"] for row in top)
    for command in (["stacks", "node1"], ["profile", "node0", "--seconds", 1]):
        groups = json.loads(lab.run(*command, "--json").out)
        assert sorted(rank for group in groups for rank in group["ranks"]) == [0, 1, 2, 3]
    assert "SWORDFISH" in lab.run("stacks", "node1", "--locals").out
    lab.touch("go")
    agree(jobs, "ok")
    assert lab.read("notified") == "end\n"
    assert not [
        path for path in (lab.folder / "state").rglob("*") if path.is_file() and b"SWORDFISH" in path.read_bytes()
    ]


def test_a_stall_warning_prints_on_every_node_and_is_notified(lab):
    lab.write("import ddplaunch\nwith ddplaunch.phase('loading', 1):\n    wait_for('go')", preamble=PLAIN)
    jobs = static(lab, [1, 1], "--hang-timeout", "off", "--notify", "sh -c 'echo $DDPLAUNCH_EVENT >> notified'")
    until(lambda: all("made no progress" in job.err for job in jobs) and (lab.folder / "notified").exists())
    lab.touch("go")
    agree(jobs, "ok")
    assert lab.read("notified") == "stall\nend\n"
