"""Scripts that start their own workers."""

import sys

import pytest
from harness import free_port, needs_recorder

SCRIPT = """
    import os, signal, sys, time, torch, torch.distributed as dist, torch.multiprocessing as mp
    def work(rank):
        port = {port} if os.environ["RANK"] == "0" else {other_port}
        dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{{port}}", rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(8 if "nan" not in {fault!r} else 10**9):
            loss = model(torch.ones(2)).sum()
            if (rank, step) == (1, 3):
                {fault}
            loss.backward()
            optimizer.step()
        dist.barrier()
    if __name__ == "__main__":
        mp.start_processes(work, nprocs=2, start_method="{method}")
"""


def write(lab, fault, method="fork"):
    return lab.write(SCRIPT.format(fault=fault, method=method, port=free_port(), other_port=free_port()))


@pytest.mark.parametrize(
    ("fault", "method", "kind", "says"),
    [
        pytest.param("continue", "spawn", "desync", "skipped a backward pass", marks=needs_recorder),
        ("loss = loss * torch.nan", "fork", "nan", "in step 3"),
        ("raise KeyError('shard')", "spawn", "crash", "rank 1 raised KeyError at train.py:10"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "fork", "crash", "SIGSEGV at train.py:10"),
        ("time.sleep(1000)", "fork", "hang", "train.py:10"),
    ],
)
def test_workers_are_judged_as_ranks(lab, fault, method, kind, says):
    limit = ["--hang-timeout", 3] if kind == "hang" else []
    lab.start("--nproc", 1, *limit, write(lab, fault, method)).expect(kind, [1], says)


def test_a_parent_may_survive_its_workers(lab):
    script = write(lab, "raise MemoryError")
    lab.write(
        f"import runpy\ntry:\n    runpy.run_path({script!r}, run_name='__main__')\nexcept Exception:\n    print('smaller')",
        "outer.py",
    )
    assert lab.start("outer.py").expect("ok").out == "smaller\n"


# The time that a parent has to react to a worker's failure, made short.
IMPATIENT = [
    sys.executable,
    "-c",
    "from ddplaunch.runtime.ranks import workers; workers._PARENT_REACTS_WITHIN = 0; from ddplaunch.cli.main import main; main()",
]
POOL = """
    import torch, torch.distributed as dist, torch.multiprocessing as mp
    def trial(number):
        {join}
        if number == 1:
            raise MemoryError("too large")
        wait_for("failed")
        {then}
    first, second = mp.start_processes(trial, nprocs=2, join=False, start_method="fork").processes
    second.join()
    open("failed", "w").close()
    first.join()
    {parent}
"""
ALONE = "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)"
TOGETHER = "dist.init_process_group('gloo', init_method='file://' + os.path.abspath('meet'), rank=number, world_size=2)"


@pytest.mark.parametrize("join", [ALONE, TOGETHER + "; dist.barrier()"])
def test_a_parent_may_tolerate_a_failed_trial(lab, join):
    code = POOL.format(join=join, then="time.sleep(1)", parent="print(first.exitcode, second.exitcode)")
    assert lab.plain(code, n=1, launcher=IMPATIENT).expect("ok").out == "0 1\n"


def test_a_tolerated_trial_is_not_blamed_for_its_parents_own_error(lab):
    job = lab.plain(POOL.format(join=ALONE, then="pass", parent="{}['best']"), n=1, launcher=IMPATIENT)
    job.expect("crash", [0], f"raised KeyError at {lab.line('best')}")


FIRST_IS_LATE = """
    forks = []
    os.register_at_fork(before=lambda: forks.append(1), after_in_child=lambda: len(forks) == 1 and wait_for("failed"))
"""


@pytest.mark.parametrize("head", ["", FIRST_IS_LATE], ids=["together", "the waiter starts late"])
def test_a_failed_worker_ends_the_job_if_another_waits_for_it(lab, head):
    job = lab.plain(head + POOL.format(join="pass", then=TOGETHER, parent="pass"), n=1, launcher=IMPATIENT)
    job.expect("crash", [1], "rank 1 raised MemoryError", "too large")


def test_a_trial_that_hangs_beside_a_failed_one_is_found(lab):
    code = POOL.format(join=ALONE, then="time.sleep(1000)", parent="pass")
    lab.plain(code, "--hang-timeout", 3, n=1).expect("hang", [0], lab.line("sleep(1000)"))


def test_under_several_ranks_we_say_what_to_run(lab):
    job = lab.start("--nproc", 2, write(lab, "pass")).expect("ok")
    assert "ddplaunch --nproc 1 train.py" in job.screen
    assert [finding["kind"] for finding in job.report["findings"]] == ["nested_job"]


def test_ranks_that_train_alone_are_warned(lab):
    lab.write(
        "import torch\nx = torch.nn.Parameter(torch.ones(1))\nsgd = torch.optim.SGD([x])\nx.sum().backward()\nsgd.step()"
    )
    assert "never joined a process group" in lab.start("--nproc", 2, "train.py").expect("ok").err


@pytest.mark.parametrize("trainer", ["parent", "worker"])
def test_one_of_the_family_trains_while_the_other_idles(lab, trainer):
    job = lab.plain(
        f"""
        import torch, torch.multiprocessing as mp
        def act(_, role):
            for step in range(20 if role == {trainer!r} else 0):
                torch.ones(1, requires_grad=True).sum().backward()
                time.sleep(0.2)
            ready() if role == {trainer!r} else wait_for("ready0")
        workers = mp.start_processes(act, ["worker"], join=False, start_method="fork")
        act(0, "parent")
        workers.join()
    """,
        "--hang-timeout",
        2,
        n=1,
    )
    job.expect("ok")
