import pytest
from harness import needs_recorder

pytestmark = [needs_recorder, pytest.mark.torch_api]


def test_a_skip_noticed_only_when_the_rank_leaves(lab):
    job = lab.ddp("""
        for step in range(300):
            loss = loss_of()
            if (RANK, step) != (0, 17):
                update(loss)
    """)
    job.expect("desync", [0], "skipped a backward pass", "in step 17", "any_rank")


def test_a_skip_in_the_last_step(lab):
    job = lab.ddp("""
        for step in range(5):
            loss = loss_of()
            if (RANK, step) != (1, 4):
                update(loss)
        dist.barrier()
    """)
    job.expect("desync", [1], "in step 4", lab.line("dist.barrier()"), lab.line("loss.backward()"))


def test_gloo_aborts_on_the_mismatch_first(lab):
    job = lab.ddp("""
        for step in range(5):
            loss = loss_of()
            if (RANK, step) != (1, 2):
                update(loss)
        dist.all_reduce(torch.ones(1000))
    """)
    job.expect("desync", [1], "skipped a backward pass")


def test_a_collective_on_one_rank_of_a_subgroup(lab):
    job = lab.ddp(
        """
        trio = dist.new_group([1, 2, 3])
        if RANK == 2:
            dist.broadcast(torch.ones(1), 1, group=trio)
        if RANK:
            dist.all_reduce(torch.ones(1), group=trio)
        dist.barrier()
    """,
        n=4,
    )
    job.expect("desync", [2], "group of ranks 1-3", "broadcast of 4 bytes on rank 2")


@pytest.mark.parametrize("code", ["dist.barrier(other if RANK else None)", "dist.recv(torch.ones(1), 1 - RANK)"])
def test_ranks_that_wait_for_each_other(lab, code):
    lab.ddp(f"other = dist.new_group()\n{code}").expect("desync", [0, 1], "wait for each other")


def test_a_rank_that_never_joins(lab):
    lab.write("""
        import os, torch
        if os.environ["RANK"] == "0":
            torch.distributed.init_process_group("gloo")
    """)
    lab.start("--nproc", 2, "train.py").expect("desync", [1], "without ever calling init_process_group")


def test_uneven_batches(lab):
    lab.ddp("for step in range(4 + RANK): update(loss_of())\ndist.barrier()").expect("desync", [0], "model.join()")


@pytest.mark.parametrize("collective", ["dist.barrier()", "dist.all_reduce(torch.ones(1))"])
def test_an_exception_behind_a_blocked_finally(lab, collective):
    job = lab.ddp(f"""
        try:
            update(loss_of(1 / RANK))
        finally:
            {collective}
    """)
    job.expect("crash", [0], "ZeroDivisionError", lab.line("1 / RANK"), "clean-up is blocked")


def test_an_exception_that_a_library_catches_on_the_spot_is_not_blamed(lab):
    code = """
        import logging, threading
        if RANK == 1:
            holder = threading.Thread(target=logging._lock.acquire)
            holder.start(), holder.join()
            logging.root.isEnabledFor(17)  # takes that lock while it handles a miss in its cache
        dist.barrier()
    """
    assert "KeyError" not in lab.ddp(code, "--hang-timeout", 2).expect("hang", [1]).screen
