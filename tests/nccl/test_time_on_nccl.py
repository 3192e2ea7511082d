"""The host runs ahead, so the time is divided by what the GPU does."""

import pytest

pytestmark = [pytest.mark.nccl, pytest.mark.alone]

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


def test_a_wait_for_a_peers_pause_is_averaging(cuda):
    code = """
        for step in range(40):
            batch = torch.randn(2, 4).to(device)  # rank 1 waits here
            update(loss_of())
            time.sleep(1.5 * (RANK == 0 and step in (10, 20)))
        finish()
    """
    time = cuda.train(code).expect("ok").report["time"]
    slow, waiting = (rank["shares"] for rank in time["ranks"])
    assert slow["other"] > 0.4 and waiting["averaging"] > 0.4 and waiting["other"] < 0.2, time


@pytest.mark.slow
def test_a_host_that_is_further_ahead_than_a_window(cuda):
    job = cuda.train("""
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
