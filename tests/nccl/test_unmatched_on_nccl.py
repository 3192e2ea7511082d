"""NCCL finishes a small broadcast that only its root has called, so such a job runs to its end."""

import pytest
from quiet import expect_quiet

pytestmark = pytest.mark.nccl
EXTRA_BROADCAST = """
    if RANK == 1:
        dist.broadcast(ones, 1)
    dist.all_reduce(ones)
    print(ones.tolist())
"""


def test_a_small_broadcast_on_one_rank_only_is_a_finding(cuda):
    job = cuda.train(EXTRA_BROADCAST, n=3)
    job.expect("ok", None, "but ranks 0-2 called different collectives", "broadcast of 32 bytes on rank 1")
    assert [finding["kind"] for finding in job.report["findings"]] == ["collectives_differ"]


@pytest.mark.stand_in
def test_it_fails_a_strict_job_that_has_left_its_group(cuda):
    job = cuda.train(f"{EXTRA_BROADCAST}    finish()", "--strict")
    job.expect("finding", [0, 1], "--allow collectives_differ", code=66)


def test_ranks_that_make_unequally_many_calls_by_design(cuda):
    code = """
        model = DDP(nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)).to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with model.join():
            for step in range(2 + RANK):
                update(loss_of())
        pairs = [dist.new_group([0, 1]), dist.new_group([1, 2])]
        if RANK < 2:
            dist.broadcast(ones, 0, group=pairs[0])
            exchange = [dist.P2POp(dist.isend, ones, 1 - RANK), dist.P2POp(dist.irecv, ones.clone(), 1 - RANK)]
            [work.wait() for work in dist.batch_isend_irecv(exchange)]
        if RANK > 0:
            for _ in range(3):
                dist.all_reduce(ones, group=pairs[1])
            dist.send(ones, 2) if RANK == 1 else dist.recv(ones, 1)
        dist.broadcast(ones, 0)
        dist.all_reduce(ones)
        ones.tolist()
        finish()
    """
    expect_quiet(cuda.train(code, n=3))
