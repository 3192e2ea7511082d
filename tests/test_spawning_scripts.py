"""Scripts that start their own workers."""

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
        pytest.param(
            "raise KeyError('shard')", "spawn", "crash", "rank 1 raised KeyError at train.py:10", marks=pytest.mark.slow
        ),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "fork", "crash", "SIGSEGV at train.py:10"),
        ("time.sleep(1000)", "fork", "hang", "train.py:10"),
    ],
)
def test_workers_are_judged_as_ranks(lab, fault, method, kind, says):
    limit = ["--hang-timeout", 3] if kind == "hang" else []
    lab.start("--nproc", 1, *limit, write(lab, fault, method)).expect(kind, [1], says)


@pytest.mark.slow
def test_a_parent_may_survive_its_workers(lab):
    script = write(lab, "raise MemoryError")
    lab.write(
        f"import runpy\ntry:\n    runpy.run_path({script!r}, run_name='__main__')\nexcept Exception:\n    print('smaller')",
        "outer.py",
    )
    assert lab.start("outer.py").expect("ok").out == "smaller\n"


def test_under_several_ranks_we_say_what_to_run(lab):
    job = lab.start("--nproc", 2, write(lab, "pass")).expect("ok")
    assert "ddplaunch --nproc 1 train.py" in job.screen
    assert [finding["kind"] for finding in job.report["findings"]] == ["nested_job"]


def test_ranks_that_train_alone_are_warned(lab):
    lab.write("import torch\nfor _ in range(3): torch.ones(1, requires_grad=True).sum().backward()")
    assert "never joined a process group" in lab.start("--nproc", 2, "train.py").expect("ok").err


@pytest.mark.slow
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
