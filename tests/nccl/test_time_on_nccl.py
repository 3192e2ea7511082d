"""The host runs ahead, so the time is divided by what the GPU does."""

import pytest
import torch

pytestmark = pytest.mark.nccl

LOOP = """
    class Samples(torch.utils.data.Dataset):
        __len__ = lambda _: 10**6
        __getitem__ = lambda _, index: time.sleep({data}) or torch.randn(4)
    model.module.register_forward_hook(lambda *_: keep_gpu_busy({busy}))
    for step, x in zip(range({steps}), torch.utils.data.DataLoader(Samples())):
        {before}
        update(loss := loss_of())
        {after}
    finish()
"""
AHEAD = "step and done.synchronize()", "(done := torch.cuda.Event()).record()"  # by one step, as a full queue keeps it
FEW_MARKS = """
        timing = sys.modules["_ddplaunch.probe.close_timing"]
        timing._ALL_TIMED_ON_GPU, timing._PERIOD_ON_GPU = 5, 1000
        timing._LEAST_SHARE = 0.2  # or one sample in the first, marked steps would count a thousandfold
"""


def late_in_a_job(cuda, code, **options):
    """The split of the time when most steps have no marks."""
    return cuda.train(FEW_MARKS + code, **options).expect("ok").report["time"]


@pytest.mark.parametrize(
    ("data", "busy", "lines", "shares", "findings"),
    [
        (0, 0.2, ("pass", "loss.item()"), {"compute": 0.85}, []),
        (0.15, 0.2, AHEAD, {"compute": 0.85}, []),
        pytest.param(0.15, 0.05, ("pass", "loss.item()"), {"data": 0.55}, ["slow_data"], marks=pytest.mark.slow),
        pytest.param(
            0, 0.05, ("pass", "loss.item(); time.sleep(0.15)"), {"other": 0.5}, ["slow_line"], marks=pytest.mark.slow
        ),
    ],
    ids=["item", "data behind a busy GPU", "data before an idle GPU", "logging"],
)
def test_only_an_idle_gpu_makes_the_hosts_time_count(cuda, data, busy, lines, shares, findings):
    after = lines[1].replace("; ", "\n        ")
    job = cuda.train(LOOP.format(data=data, busy=busy, steps=60, before=lines[0], after=after)).expect("ok")
    assert all(job.report["time"]["shares"][use] > least for use, least in shares.items()), job.report["time"]
    assert [each["kind"] for each in job.report["findings"]] == findings


def test_a_wait_for_a_peers_pause_is_averaging_in_steps_without_marks(cuda):
    if torch.__version__ < "2.5":
        pytest.skip("this torch does not say which collectives have finished")
    code = """
        for step in range(60):
            batch = torch.randn(2, 4).to(device)  # rank 1 waits here
            update(loss_of())
            time.sleep(3 * (RANK == 0 and step in (20, 40)))
        finish()
    """
    time = late_in_a_job(cuda, code)
    slow, waiting = (rank["shares"] for rank in time["ranks"])
    assert slow["other"] > 0.4 and waiting["averaging"] > 0.4 and waiting["other"] < 0.2, time


@pytest.mark.slow
def test_a_pending_receive_does_not_make_a_pause_averaging(cuda):
    code = """
        side = dist.new_group()
        dist.send(ones, 1, side) if RANK == 0 else dist.recv(ones, 0, side)
        for step in range(60):
            update(loss_of())
            if step == 10 and RANK == 1:
                order = dist.irecv(ones, 0, side)
            time.sleep(3 * (step in (20, 40)))
        dist.send(ones, 1, side) if RANK == 0 else order.wait()
        finish()
    """
    time = late_in_a_job(cuda, code)
    assert all(rank["shares"]["other"] > 0.4 for rank in time["ranks"]), time


@pytest.mark.slow
def test_steps_that_have_become_long_are_all_timed(cuda):
    code = """
        timing._LEAST_SHARE = 0.001
        for step in range(48):
            loss = loss_of()
            keep_gpu_busy(1.5 * (step >= 40))
            update(loss)
            loss.item()
        assert sys.modules["_ddplaunch.probe.bootstrap"].probe.timing.is_timed
        finish()
    """
    assert late_in_a_job(cuda, code, n=1)["shares"]["compute"] > 0.8


@pytest.mark.slow
def test_an_evaluation_counts_whichever_step_it_follows(cuda):
    code = """
        for step in range(60):
            update(loss := loss_of())
            for _ in range(40 * (step in (20, 40))):
                with torch.no_grad():
                    loss_of().item()
                time.sleep(0.05)
        finish()
    """
    assert late_in_a_job(cuda, code, n=1)["shares"]["other"] > 0.5


@pytest.mark.slow
def test_a_host_that_is_further_ahead_than_a_run_of_marked_steps(cuda):
    job = cuda.train("""
        sys.modules["_ddplaunch.probe.close_timing"]._ALL_TIMED_ON_GPU = 5  # as in most steps of a long job
        model.module.register_forward_hook(lambda *_: keep_gpu_busy(0.04 if RANK else 0.005))
        events = [torch.cuda.Event() for _ in range(20)]
        for step in range(300):
            events[step % 20].synchronize()
            update(loss_of())
            events[step % 20].record()
        finish()
    """)
    waiting, slow = (rank["shares"] for rank in job.expect("ok").report["time"]["ranks"])
    assert waiting["averaging"] > 0.6 and slow["compute"] > 0.6, job.report["time"]
