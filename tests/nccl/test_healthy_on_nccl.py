"""Healthy NCCL jobs are not stopped, changed or made to wait."""

import json

import pytest
from harness import TORCHRUN
from quiet import expect_quiet, warnings_of

pytestmark = pytest.mark.nccl

MESH = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed._composable.fsdp import fully_shard
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).to(device)
    mesh = init_device_mesh("cuda", (WORLD // 2, 2), mesh_dim_names=("replicas", "shards"))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
"""


@pytest.mark.telling
def test_training_gives_the_weights_that_it_gives_under_torchrun(cuda):
    code = f"""
    scaler, scales = torch.amp.GradScaler("cuda", init_scale=2.0**127), set()
    for step in range(20):  # overflows, and a NaN loss, that the scaler drops
        optimizer.zero_grad()
        scaler.scale(loss_of(torch.nan if (RANK, step) == (1, 15) else 100)).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.add(scaler.get_scale())
    assert len(scales) > 2
    assert len(list(torch.utils.data.DataLoader(range(4), num_workers=1))) == 4  # forked after CUDA has begun
    RANK or print(model.module.weight.tolist())
    {MESH}
    for step in range(4):
        update(loss_of())
    weights = [parameter.full_tensor().tolist() for parameter in model.parameters()]
    RANK or print(weights)
    finish()
    """
    ours = expect_quiet(cuda.train(code))
    assert ours.out == cuda.train(code, launcher=[TORCHRUN]).wait().out
    assert len(ours.out.splitlines()) == 2 and "nan" not in ours.out


@pytest.mark.stand_in
def test_the_probe_adds_no_synchronisation_collective_or_context(cuda):
    code = """
        import ctypes, ddplaunch
        calls = ctypes.CDLL(None).stand_in_calls
        scaler = torch.amp.GradScaler("cuda", init_scale=2)
        torch.full((), 2.0, device=device) * ones[0]  # a kernel of the scaler's, which the probe would load sooner
        for step in range(30):
            if step == 1:
                loaded = calls(b"kernel loads")  # each waits for the GPU
            loss = loss_of()
            update(scaler.scale(loss) if step % 2 else loss)
            ddplaunch.report(loss=loss, other=ones[0])
            time.sleep(3 if step == 20 else 0)  # so that the ranks are asked for evidence
        print([RANK, calls(b"kernel loads") - loaded, *(calls(kind) for kind in (b"synchronisations", b"collectives", b"contexts"))])
        finish()
    """
    ours, theirs = expect_quiet(cuda.train(code)), cuda.train(code, launcher=[TORCHRUN]).wait()
    counts = sorted(map(json.loads, ours.out.splitlines()))
    assert counts == sorted(map(json.loads, theirs.out.replace("][", "]\n[").split("\n")[:2]))
    assert all(waits > 0 and collectives > 30 and contexts == 1 for *_, waits, collectives, contexts in counts)


@pytest.mark.telling
def test_torch_sees_no_synchronisation_in_a_step(cuda):
    job = cuda.train("""
        import ddplaunch
        for step in range(30):
            torch.cuda.set_sync_debug_mode("error" if step > 5 else "default")  # DDP waits while it makes its buckets
            update(loss := loss_of())
            ddplaunch.report(loss=loss)
        torch.cuda.set_sync_debug_mode("default")
        finish()
    """)
    expect_quiet(job)


@pytest.mark.telling
def test_long_waits_that_will_end_are_no_deadlock(cuda):
    code = """
        first, second = dist.new_group(), dist.new_group()
        for group in (first, second):
            dist.all_reduce(ones, group=group)
        # A slow GPU, behind hosts that have run on through different groups.
        keep_gpu_busy(7 * (RANK == 2))
        early = dist.all_reduce(ones.clone(), group=first, async_op=True)
        dist.all_reduce(ones, group=second)
        early.wait()
        ones.tolist()
        # A ring in one batch, and then a pipeline whose first stage is slow.
        ring = [dist.P2POp(dist.isend, ones, (RANK + 1) % 3, first), dist.P2POp(dist.irecv, ones.clone(), (RANK - 1) % 3, first)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        time.sleep(7) if RANK == 0 else dist.recv(ones, RANK - 1)
        RANK == 2 or dist.send(ones, RANK + 1)
        ones.tolist()
        finish()
    """
    expect_quiet(cuda.train(code, n=3))


@pytest.mark.telling
def test_a_receive_that_is_pending_while_the_rank_trains(cuda):
    """The first launch of a kernel waits for all the GPU's work. One of ours would wait for that receive for ever."""
    job = cuda.train("""
        there, back, model = dist.new_group(), dist.new_group(), model.module
        for step in range(40):
            answer = dist.irecv(ones.clone(), 1, group=back) if RANK == 0 and step else None
            update(loss_of())
            dist.send(ones, 1, group=there) if RANK == 0 else dist.recv(ones, 0, group=there)
            if RANK == 1:
                dist.send(ones, 0, group=back)
            else:
                answer.wait() if answer else dist.recv(ones, 1, group=back)
        finish()
    """)
    expect_quiet(job)


@pytest.mark.telling
def test_ranks_that_leave_wait_for_a_last_evaluation(cuda):
    code = """
        import ddplaunch
        update(loss := loss_of())
        ddplaunch.report(loss=loss.item())
        for _ in range(12 * (RANK == 0)):
            print("evaluating")
            time.sleep(0.5)
        dist.destroy_process_group()
    """
    expect_quiet(cuda.train(code, "--hang-timeout", 3, n=3))


def test_batches_that_receive_first_behind_a_slow_gpu_are_no_deadlock(cuda):
    """nccl2 records the parts of a batch like single transfers, of which these would be stuck."""
    job = cuda.train("""
        ring = [dist.P2POp(dist.irecv, ones.clone(), 1 - RANK), dist.P2POp(dist.isend, ones, 1 - RANK)]
        for seconds in (0, 8):
            keep_gpu_busy(seconds * RANK)
            dist.batch_isend_irecv(ring).pop().wait()
            torch.cuda.synchronize()
        finish()
    """)
    expect_quiet(job)


def test_calls_that_are_refused_or_simulated_on_one_rank_are_no_mismatch(cuda):
    """Each takes a number there and never runs, so that the ranks' later calls have different numbers."""
    code = """
        other = dist.new_group()
        dist.all_reduce(ones, group=other)
        if RANK == 0:
            try:
                dist.all_reduce(torch.ones(4, 4, device=device)[:, ::2])
            except (ValueError, RuntimeError):
                pass
        simulates = hasattr(dist, "_time_estimator")
        if simulates and RANK == 0:
            with dist._time_estimator(other, device):
                dist.all_reduce(ones, group=other)
        keep_gpu_busy(5 * RANK)
        for group in (None, other):
            dist.broadcast(ones, 1, group=group)
            dist.all_reduce(ones, group=group)
        ones.tolist()
        print(simulates)
        finish()
    """
    job = cuda.train(code).expect("ok")
    assert all("deadlocks may go unproven" in warning for warning in warnings_of(job))
    assert ("time estimator" in " ".join(warnings_of(job))) == ("True" in job.out)


def test_ranks_may_interleave_one_groups_calls_on_gloo_and_on_nccl_differently(cuda):
    code = """
        dist.all_reduce(ones)
        keep_gpu_busy(5 * RANK)
        RANK and dist.all_reduce(torch.ones(1))
        dist.broadcast(ones, 1)
        RANK or dist.all_reduce(torch.ones(1))
        dist.all_reduce(ones)
        ones.tolist()
        finish()
    """
    expect_quiet(cuda.train(code, env={"BACKEND": "cpu:gloo,cuda:nccl"}))


@pytest.mark.parametrize("sets_its_own", [False, True])
def test_workers_of_mp_spawn_get_a_gpu_each(cuda, sets_its_own):
    cuda.needs(2)
    code = f"""
        def work(gpu):
            if {sets_its_own}:
                os.environ["LOCAL_RANK"] = str(gpu)
            rank = 1 - gpu if {sets_its_own} else gpu
            dist.init_process_group("nccl", init_method=f"file://{{os.getcwd()}}/store", rank=rank, world_size=2)
            torch.cuda.set_device(gpu)
            dist.all_reduce(ones := torch.ones(1).cuda())
            print(ones.item(), os.environ["LOCAL_RANK"])
            dist.destroy_process_group()
        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """
    assert sorted(expect_quiet(cuda.bare(code, n=1)).out.splitlines()) == ["2.0 0", f"2.0 {int(sets_its_own)}"]


@pytest.mark.alone
@pytest.mark.telling
def test_a_step_does_not_wait_for_the_scripts_own_large_copies(cuda):
    """A GPU has one engine for copies to the host. One of the probe's on the step's stream could queue behind these."""
    code = """
        large = torch.zeros(1 << (24 if "STAND_IN_DIR" in os.environ else 28), device=device)
        staged, side = torch.empty(large.shape, pin_memory=True), torch.cuda.Stream()
        for step in range(10):
            update(loss_of())
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            for _ in range(100):
                staged.copy_(large, non_blocking=True)
        for step in range(5):
            update(loss_of())
        torch.cuda.current_stream().synchronize()
        print("behind the copies" if side.query() else "beside the copies")
        finish()
    """
    assert expect_quiet(cuda.train(code, n=1)).out == "beside the copies\n"


def test_a_look_at_a_waiting_rank_imports_nothing(cuda):
    code = """
        torch.cuda.set_device(device)
        dist.init_process_group("nccl")
        dist.all_reduce(ones := torch.ones(1, device=device))
        before = set(sys.modules)
        time.sleep(4 * RANK)
        dist.all_reduce(ones)
        ones.item()
        print([name for name in set(sys.modules) - before if name.startswith("torch")])
        dist.destroy_process_group()
    """
    assert expect_quiet(cuda.bare(code, "--start", "cold")).out == "[]\n" * 2


def test_a_second_group_that_one_rank_is_late_for(cuda):
    job = cuda.train(f"""
        update(loss_of())
        del model
        finish()
        time.sleep(4 * RANK)
        dist.init_process_group("nccl", init_method="file://{cuda.lab.folder}/store", rank=RANK, world_size=WORLD)
        dist.broadcast(ones, 0)
        finish()
    """)
    expect_quiet(job)


def test_work_on_the_thread_of_backward_is_progress(cuda):
    cuda.lab.write(
        "import time\ndef compile_slowly(gradient):\n    until = time.time() + 5\n    while time.time() < until: sum(range(10**5))",
        "triton/compiler/slow.py",
    )
    code = """
        import runpy
        loss = loss_of()
        RANK and loss.register_hook(runpy.run_path("triton/compiler/slow.py")["compile_slowly"])
        update(loss)
        finish()
    """
    expect_quiet(cuda.train(code, "--hang-timeout", 3))


def test_a_vote_in_a_script_that_never_sets_its_device(cuda):
    cuda.needs(3)
    code = """
        import ddplaunch
        dist.init_process_group("nccl")
        dist.all_reduce(ones := torch.ones(1, device=device))
        print(ddplaunch.any_rank(RANK == 2), ddplaunch.all_finite(ones))
        dist.destroy_process_group()
    """
    assert expect_quiet(cuda.bare(code, n=3)).out.splitlines() == ["True True"] * 3


def test_a_warm_start_leaves_cuda_to_each_rank_and_can_set_its_device(cuda):
    cuda.needs(2)
    code = """
        assert not torch.cuda.is_initialized()
        print(torch.ones(1, device="cuda").device, torch.rand(4, device="cuda").tolist())
    """
    job = expect_quiet(cuda.bare(code, "--set-device", "--start", "warm"))
    devices, numbers = zip(*sorted(line.split(" ", 1) for line in job.out.splitlines()), strict=True)
    assert devices == ("cuda:0", "cuda:1") and numbers[0] != numbers[1]
    assert job.report["start"]["mode"] == "warm"


@pytest.mark.telling
def test_ranks_of_a_warm_start_begin_cuda_themselves_in_every_attempt(cuda):
    code = """
        assert not torch.cuda.is_initialized()
        torch.cuda.set_device(device)
        dist.init_process_group("nccl")
        dist.all_reduce(ones := torch.ones(1, device=device))
        assert ones.item() == 2
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
        print(torch.rand(4, device=device).tolist())
        dist.destroy_process_group()
    """
    job = cuda.bare(code, "--start", "warm", "--max-restarts", 1).expect("ok")
    assert len(set(job.out.splitlines())) == 2 and job.report["start"]["mode"] == "warm"
