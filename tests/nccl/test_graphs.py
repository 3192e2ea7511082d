"""Steps and collectives that are captured in a CUDA graph, and replayed."""

import pytest
from quiet import warnings_of

pytestmark = pytest.mark.nccl

CAPTURED_STEP = """
    model, inputs = nn.Linear(4, 1).to(device), torch.ones(2, 4, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        model(inputs).sum().backward()
        optimizer.step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        optimizer.zero_grad(set_to_none=False)
        model(inputs).sum().backward()
        {in_graph}
    for step in range(1, 10**9):
        inputs.fill_(torch.nan if step == {bad_step} else 1.0)
        graph.replay()
        {after}
        time.sleep(0.01)
"""
STEPS = {
    "eager": {"in_graph": "pass", "after": "optimizer.step()"},
    "captured": {"in_graph": "optimizer.step()", "after": "pass"},
}


@pytest.mark.telling
@pytest.mark.parametrize("update", STEPS)
def test_a_nan_in_a_replayed_step_ends_the_job(cuda, update):
    job = cuda.bare(CAPTURED_STEP.format(bad_step=20, **STEPS[update]), n=1)
    job.expect("nan", [0], "in step 20", cuda.lab.line("graph.replay()"))
    assert "replayed from a CUDA graph" in warnings_of(job)[0]


def test_max_steps_counts_replayed_updates(cuda):
    job = cuda.bare(CAPTURED_STEP.format(bad_step=0, **STEPS["captured"]), "--max-steps", 30, n=1)
    job.expect("ok", [], "every rank made 30 updates")


def test_a_graph_that_is_reset_or_dropped_gives_all_its_memory_back(cuda):
    code = """
        weight = torch.ones(4, device=device, requires_grad=True)
        with torch.cuda.stream(side := torch.cuda.Stream()):
            (weight * 2).sum().backward()
        torch.cuda.synchronize()
        before = torch.cuda.memory_allocated()
        for is_reset in (True, False):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
                (weight * 2).sum().backward()
            graph.replay()
            torch.cuda.synchronize()
            held = torch.cuda.memory_allocated()
            graph.reset() if is_reset else (graph := None)
            print(torch.cuda.memory_allocated() < held)
    """
    assert cuda.bare(code, n=1).expect("ok").out.split() == ["True", "True"]


@pytest.mark.telling
def test_captured_sends_are_never_taken_for_a_wait(cuda):
    """ProcessGroupNCCL leaves entries for them that never finish. Rank 1 goes, and rank 0 then works for a while."""
    job = cuda.train("""
        import select
        def exchange():
            ring = [dist.P2POp(dist.isend, ones, 1 - RANK), dist.P2POp(dist.irecv, received, 1 - RANK)]
            for work in dist.batch_isend_irecv(ring):
                work.wait()
            dist.send(ones, 1) if RANK == 0 else dist.recv(received, 0)
        received = ones.clone()
        exchange()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            exchange()
        graph.replay()
        torch.cuda.synchronize()
        select.select([], [], [], 4 * (RANK == 0))
        dist.all_reduce(ones)
        ones.tolist()
        del graph
        finish()
    """)
    (warning,) = warnings_of(job.expect("ok"))
    assert "replayed from a CUDA graph" in warning and "Failed to update state" not in job.err


def test_ranks_that_capture_unequally_and_slowly(cuda):
    job = cuda.train("""
        plain, side = nn.Linear(4, 1).to(device), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            plain(batch).sum().backward()
        torch.cuda.synchronize()
        for _ in range(1 + RANK):  # which leaves their counts of collectives apart for good
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                plain(batch).sum().backward()
                dist.all_reduce(ones)
                time.sleep(3 * (RANK == 0))  # so that it is asked for evidence in mid-capture
        graph.replay()
        dist.broadcast(ones, 0)
        keep_gpu_busy(4 * RANK)
        dist.all_reduce(ones)
        dist.broadcast(ones, 0)
        print(ones[0].item())
        del graph
        finish()
    """)
    assert job.expect("ok").out.split() == ["4.0", "4.0"]
    assert sorted(finding["kind"] for finding in job.report["findings"]) == ["replayed_step", "unprovable"]
