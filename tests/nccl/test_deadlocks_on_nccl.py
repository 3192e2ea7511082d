"""A host that waits on NCCL is at `.item()` or `synchronize()`. The report names the collective's own line."""

import json
import time

import pytest
from harness import needs_nccl2, until

pytestmark = pytest.mark.nccl


@pytest.mark.telling
def test_a_skipped_backward_pass(cuda):
    code = """
        for step in range(50):  # by step 40 they are only counted
            loss = loss_of()
            if (RANK, step) == (2, 40):
                continue
            update(loss)
            print(loss.item())
        finish()
    """
    job, lab = cuda.train(code, n=4), cuda.lab
    job.expect("desync", [2], "skipped a backward pass", "in step 40", "ranks 0-1,3 waiting in all_reduce")
    assert lab.line("loss.backward()") in job.screen and "memory has not come back" not in job.err


def test_a_skip_after_which_the_host_runs_on_into_an_evaluation(cuda):
    code = """
        net = DDP(nn.BatchNorm1d(4).to(device))
        for step in range(20):
            batch = torch.rand(2, 4).to(device)  # the peers wait here, after as many backward passes
            loss = net(batch).sum()
            if (RANK, step) != (1, 12):
                loss.backward()  # left out
            if step % 4 == 1:
                with torch.no_grad():
                    net(batch).sum().item()
        finish()
    """
    job = cuda.train(code, n=3).expect("desync", [1], "skipped a backward pass", "in step 12")
    assert job.verdict["where"] == cuda.lab.line("# left out")


@needs_nccl2
@pytest.mark.parametrize("backend", ["nccl-lazy", "cpu:gloo,cuda:nccl"])
def test_a_skip_after_a_refused_call_on_another_backend(cuda, backend):
    code = """
        try:
            dist.all_reduce(ones, op=dist.ReduceOp.BAND)
        except ValueError:
            pass
        for step in range(10):
            loss = loss_of()
            if (RANK, step) != (1, 5):
                update(loss)
                loss.item()
        dist.all_reduce(ones)
        ones.cpu()
    """
    cuda.train(code, n=3, env={"BACKEND": backend}).expect("desync", [1], "skipped a backward pass", "in step 5")


@needs_nccl2
def test_a_circle_in_blocking_mode_in_a_second_round_after_a_caught_error(cuda):
    code = """
        finish()
        dist.init_process_group("nccl", init_method=f"file://{os.getcwd()}/store", rank=RANK, world_size=WORLD)
        model, other = DDP(model.module), dist.new_group()
        try:
            RANK or dist.all_reduce([ones])
        except TypeError:
            pass
        update(loss_of())
        dist.recv(ones, 1 - RANK, group=other)
    """
    cuda.train(code, env={"TORCH_NCCL_BLOCKING_WAIT": "1"}).expect("desync", [0, 1], "waiting in recv")


def test_a_skip_in_one_group_of_a_mesh(cuda):
    code = """
        from torch.distributed.device_mesh import init_device_mesh
        mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("stages", "data"))
        model = DDP(nn.Linear(4, 1).to(device), process_group=mesh.get_group("data"))
        for step in range(10):
            loss = loss_of()
            if (RANK, step) != (3, 5):
                update(loss)
                loss.item()
        finish()
    """
    cuda.train(code, n=4, env={"EAGER": "1"}).expect("desync", [3], "skipped a backward pass")


@pytest.mark.telling
def test_a_rank_that_runs_out_of_batches_under_fsdp2(cuda):
    code = """
        from torch.distributed._composable.fsdp import fully_shard
        model = nn.Linear(4, 3).to(device)
        fully_shard(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(5 if RANK == 1 else 6):
            update(loss := loss_of())
            loss.item()
        dist.destroy_process_group()
    """
    cuda.train(code, n=3).expect("desync", [1], "after 5 steps", "different numbers of batches")


@pytest.mark.telling
def test_a_rank_that_exits_before_the_first_collective(cuda):
    code = """
        torch.cuda.set_device(device)
        dist.init_process_group("nccl")
        if RANK == 2:
            sys.exit()
        DDP(nn.Linear(4, 1).to(device))
    """
    cuda.bare(code, n=3).expect("desync", [2], cuda.lab.line("sys.exit()"))


def test_a_collective_on_one_rank_only_is_named_where_it_was_called(cuda):
    code = """
        ones = torch.ones(1 << 23, device=device)  # real NCCL finishes small calls that differ, with wrong values
        if RANK == 1:
            dist.broadcast(ones, 1)
        dist.all_reduce(ones)
        copy = ones.clone()
        print(copy.tolist())
    """
    job, line = cuda.train(code, n=3), cuda.lab.line
    job.expect("desync", [1], line("dist.all_reduce(ones)"), f"the host ran on to {line('copy.tolist()')}")
    assert job.verdict["where"] == line("dist.broadcast")


def test_groups_used_in_different_orders(cuda):
    code = """
        groups = [dist.new_group([0, 1]) for _ in range(2)]
        if RANK < 2:
            for group in groups + (groups if RANK else groups[::-1]):
                dist.all_reduce(ones, group=group)
            torch.cuda.synchronize()
        finish()
    """
    cuda.train(code, n=3).expect("desync", [0, 1], "wait for each other", cuda.lab.line("dist.all_reduce"))


@pytest.mark.parametrize(
    ("exchange", "ranks"),
    [
        ("dist.recv(ones, (RANK - 1) % WORLD); dist.send(ones, (RANK + 1) % WORLD)", 3),
        ("[work.wait() for work in (dist.irecv(ones, 1 - RANK), dist.isend(ones.clone(), 1 - RANK))]", 2),
    ],
    ids=["a ring", "asynchronous"],
)
@pytest.mark.telling
def test_every_rank_receives_first(cuda, exchange, ranks):
    job = cuda.train(f"{exchange}\nones.cpu()", n=ranks)
    job.expect("desync", list(range(ranks)), "wait for each other", "recv")


def test_a_rank_that_is_stuck_in_a_hook(cuda):
    code = """
        import threading
        loss = loss_of()
        RANK == 1 and loss.register_hook(lambda gradient: threading.Event().wait())
        update(loss)
        loss.item()
    """
    job = cuda.train(code, "--hang-timeout", 3, n=3).expect("hang", [1], "ranks 0,2 waiting in all_reduce")
    assert job.verdict["where"] == cuda.lab.line("register_hook") and "_engine_run_backward" not in job.screen


def test_a_dead_download_beside_the_chatter_of_the_store(cuda):
    code = """
        import socket
        server = socket.create_server(("127.0.0.1", 0))
        RANK and socket.create_connection(server.getsockname()).makefile("rb").read(1)
        finish()
    """
    cuda.train(code, "--hang-timeout", 3).expect("hang", [1], cuda.lab.line("create_connection"))


@pytest.mark.telling
def test_torchs_own_timeout_blames_the_late_rank(cuda):
    code = """
        import datetime
        impatient = dist.new_group(timeout=datetime.timedelta(seconds=5))
        dist.all_reduce(ones, group=impatient)
        time.sleep(1000 * RANK)
        dist.all_reduce(ones, group=impatient)
        ones.cpu()
    """
    job = cuda.train(code, env={"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"})
    job.expect("hang", [1], cuda.lab.line("time.sleep(1000"), "longer timeout=")


def test_top_marks_the_rank_whose_gpu_is_slow(cuda):
    code = """
        while True:
            keep_gpu_busy(0.3 if RANK == 1 else 0.01)
            update(loss := loss_of())
            loss.item()
            ready()
    """
    cuda.needs(3)
    cuda.train(code, n=3)
    cuda.lab.await_ready(3)

    def is_rank_1_waited_for():
        time.sleep(1)  # each look starts a Python, which would slow the ranks
        shares = [rank["wait_share"] for rank in json.loads(cuda.lab.run("top", "--json").out)["ranks"]]
        return None not in shares and min(shares[0], shares[2]) - shares[1] > 0.3

    until(is_rank_1_waited_for)
