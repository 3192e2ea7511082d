"""Crashes and deadlocks that come of being distributed."""

import os

import pytest
from harness import until
from terminal import Terminal

from ddplaunch.diagnose.explain import explain
from ddplaunch.protocol import facts
from ddplaunch.protocol.crash_causes import LoadedBeforeTraining
from ddplaunch.protocol.observations import RankView
from ddplaunch.protocol.verdicts import Verdict
from ddplaunch.render.tracebacks import traceback_lines

DATA = """
    from torch.utils.data import DataLoader, DistributedSampler
    data = torch.randn(10, 4)
"""
# A restart costs less than a launch, so each attempt has one of these.
CRASHES = {
    "model.weight": "attribute_of_module",
    "model.nothing": None,
    "model.module.module": "not_wrapped",
    "model.module.load_state_dict(model.state_dict())": "keys_differ_by_prefix",
    "model.load_state_dict({'other': 1})": None,
    "next(iter(DataLoader(data, 8, sampler=DistributedSampler(data), drop_last=True)))": "empty_loader",
    "1 / len(loader := DataLoader(data, 16, drop_last=True))": "empty_loader",
    "next(iter(DataLoader(data, 4, sampler=range(0))))": "empty_loader",
    "torch.load('nowhere.pt')": None,
    "torch.save(os.stat('.'), f'{RANK}.pt'); torch.load(f'{RANK}.pt', weights_only=True)": "known_errors",
    "RANK or os.mkdir('out'); dist.barrier(); RANK and os.mkdir('out')": "made_meanwhile",
    "os.kill((batches := iter(DataLoader(data, num_workers=1)))._workers[0].pid, 9)": "worker_killed",
}


def test_each_crash_gets_its_own_cause_and_no_other(lab):
    script = f"""
    for _ in range(3):
        update(loss_of())
    exec({list(CRASHES)!r}[int(os.environ["TORCHELASTIC_RESTART_COUNT"])])
    time.sleep(20)
    """
    job = lab.ddp(DATA + script, "--max-restarts", len(CRASHES) - 1).expect("crash")
    told = [attempt["verdict"] for attempt in job.report["attempts"]]
    assert [next(iter(verdict["facts"].keys() - {"raised", "bad_data"}), None) for verdict in told] == list(
        CRASHES.values()
    )
    assert "each of 2 ranks gets 5 samples, and drop_last drops a batch below 8" in told[5]["details"][0]
    assert "its sampler gives this rank none of the data set's 10 samples" in told[7]["details"][0]
    assert "weights_only=False" in told[9]["hints"][0]
    assert "model.module.weight" in told[0]["hints"][0] and '"module."' in told[3]["hints"][0]


@pytest.mark.fast
def test_an_exit_names_the_exception_that_was_being_handled(lab):
    script = """
    try:
        {}["label"]
    except KeyError:
        sys.exit(3)
    """
    job = lab.plain(script, n=1).expect("crash", [0], f"while handling KeyError from {lab.line('label')}", code=3)
    assert job.verdict["where"] == lab.line("label")


@pytest.mark.parametrize(("default", "is_blamed"), [("0", True), ("int(os.environ['LOCAL_RANK'])", False)])
def test_a_local_rank_that_nobody_passes(lab, default, is_blamed):
    script = f"""
    import argparse, torch
    parser = argparse.ArgumentParser()
    parser.add_argument("--local_rank", type=int, default={default})
    arguments = parser.parse_args()
    raise RuntimeError("Duplicate GPU detected")
    """
    job = lab.plain(script).expect("crash")
    assert ("--local_rank '${local_rank}'" in job.screen) == is_blamed != ("--set-device" in job.screen)


def test_a_file_that_is_read_before_it_is_written(lab):
    script = """
    try:
        RANK and torch.load("late.pt")
    finally:
        ready()
        wait_for("ready1")
        RANK or torch.save(1, "late.pt")
        wait_for("late.pt")
    time.sleep(20)
    """
    lab.ddp(script).expect("crash", [1], "yet to write late.pt", "dist.barrier()")


def test_a_rendezvous_file_of_an_earlier_job(lab):
    os.utime(lab.folder / lab.write("junk", "meet"), (1, 1))
    script = f"""
    import torch.distributed as dist
    dist.init_process_group("gloo", init_method="file://{lab.folder}/meet", rank=RANK, world_size=2)
    """
    job = lab.plain(script, "--hang-timeout", 3).wait()
    assert job.code and "meet was left by an earlier attempt" in job.screen


DEADLOCKS = {
    "Rank 1 ran out of batches after 4, and rank 0 has drawn 5": """
    for x in DataLoader(data[: 10 - 2 * RANK], 2):
        update(model(x).sum())
    dist.barrier()
    """,
    "Rank 1 left the loader": """
    for at, x in enumerate(DataLoader(data)):
        if (RANK, at) == (1, 3):
            break
        update(model(x).sum())
    dist.barrier()
    """,
    "6 times, and rank 1 only 5 times": """
    update(loss_of())
    for x in data[: 6 - RANK]:
        dist.all_reduce(x)
    dist.barrier()
    """,
    "only rank 0 ran the wrapped model without gradients": """
    model = DDP(nn.BatchNorm1d(4))
    update(model(data).sum())
    with torch.no_grad():
        RANK or model(data)
    dist.barrier()
    """,
    "Such passes so far: 7 on rank 1, and 5 on rank 0": """
    for epoch in range(3):
        with model.join():
            for x in data:
                update(model(x).sum())
        with torch.no_grad():
            [model(x) for x in data[: 5 + 2 * RANK]]
    """,
    "Such passes so far: 4 on rank 1, and 3 on rank 0": """
    from torch.distributed.fsdp import fully_shard
    sharded = fully_shard(nn.Linear(4, 4), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    with torch.no_grad():
        total = sum(sharded(x).sum() for x in data[: 3 + RANK])
    dist.all_reduce(total)
    """,
    "rank 1 did not resume: only rank 0 loaded a checkpoint": """
    RANK or optimizer.load_state_dict(optimizer.state_dict())
    for step in range(0 if RANK else 5, 10):
        update(loss_of())
    """,
    "400 float32 elements on rank 1": """
    dist.all_reduce(torch.ones(4 + 396 * RANK))
    dist.barrier()
    """,
}


@pytest.mark.parametrize("words", DEADLOCKS)
def test_a_deadlock_is_told_by_its_counts(lab, words):
    job = lab.ddp(DATA + DEADLOCKS[words]).expect("desync", None, words)
    assert len(job.verdict["hints"]) == 1 and "--on-nan" not in job.screen


def test_what_differs_harmlessly_is_not_blamed(lab):
    script = """
    model = DDP(nn.BatchNorm1d(4))
    update(model(data).sum())
    list(DataLoader(data[: 10 - RANK]))
    RANK or dist.barrier()
    with torch.no_grad():
        model(data)
    """
    assert not {"lone_forward", "ran_out_of_batches"} & lab.ddp(DATA + script).expect("desync").verdict["facts"].keys()


@pytest.mark.fast
@pytest.mark.parametrize(("hosts", "is_blamed"), [("aabb", True), ("aaaa", False)])
def test_weights_that_only_one_host_has_loaded_are_a_resume(hosts, is_blamed):
    views = [RankView(rank, host, backwards=5) for rank, host in enumerate(hosts)]
    for view in views[:2]:
        view.keep(LoadedBeforeTraining("train.py:9", has_optimizer=False))
    verdict = explain(Verdict.of("desync", [0, 1], facts.LeftEarly([0, 1], has_exited=True)), views)
    assert (verdict.ranks == [2, 3]) == isinstance(verdict.facts[0], facts.ResumedAlone) == is_blamed


@pytest.mark.fast
def test_a_traceback_leads_with_the_users_frames():
    def frame(file, line):
        return f'  File "{file}", line {line}, in f\n    code{line}\n    ^^^^\n'

    library = "".join(frame("/env/site-packages/torch/a.py", line) for line in range(2, 9))
    text = f"Traceback (most recent call last):\n{frame('/me/train.py', 1)}{library}KeyError: 1\n"
    assert [line.strip() for line in traceback_lines(text)[2:] if "File" not in line] == [
        "code1",
        "... 6 frames in libraries ...",
        "code8",
        "KeyError: 1",
    ]
    assert traceback_lines(text, is_brief=True) == ['  File "/me/train.py", line 1, in f', "    code1", "KeyError: 1"]


@pytest.mark.fast
def test_a_terminal_shows_a_traceback_once(lab):
    terminal = Terminal(lab, ["--nproc", 1, lab.write("{}[1]")]).wait()
    assert terminal.err.count("Traceback") == 1 and "KeyError: 1" in terminal.err.rpartition("ddplaunch: crash")[2]


@pytest.mark.fast
def test_the_report_of_a_running_job_has_its_earlier_attempts(lab):
    script = """
    {"1": 0}[os.environ["TORCHELASTIC_RESTART_COUNT"]]
    ready()
    wait_for("go")
    """
    job = lab.plain(script, "--max-restarts", 1, "--name", "long", n=1)
    until((lab.folder / "ready0").exists)
    report = lab.run("report", "long")
    assert report.code == 0 and "Attempt 0" in report.out and "rank 0 raised KeyError" in report.out
    lab.touch("go")
    job.expect("ok")
