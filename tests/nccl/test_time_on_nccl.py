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


def main_use(split):
    """Shares are sampled and vary with the load, so only the largest is asserted. Each script plants 70% or more."""
    return max(split["shares"], key=split["shares"].get)


@pytest.mark.parametrize(
    ("data", "busy", "lines", "use", "findings"),
    [
        (0, 0.2, ("pass", "loss.item()"), "compute", []),
        (0.15, 0.2, AHEAD, "compute", []),
        (0.15, 0.05, ("pass", "loss.item()"), "data", ["slow_data"]),
        (0, 0.05, ("pass", "loss.item(); time.sleep(0.15)"), "other", ["slow_line"]),
    ],
    ids=["item", "data behind a busy GPU", "data before an idle GPU", "logging"],
)
def test_only_an_idle_gpu_makes_the_hosts_time_count(cuda, data, busy, lines, use, findings):
    after = lines[1].replace("; ", "\n        ")
    job = cuda.train(LOOP.format(data=data, busy=busy, steps=60, before=lines[0], after=after)).expect("ok")
    assert main_use(job.report["time"]) == use, job.report["time"]
    assert [finding["kind"] for finding in job.report["findings"]] == findings


def test_a_wait_for_a_peers_pause_is_averaging(cuda):
    code = """
        for step in range(40):
            batch = torch.randn(2, 4).to(device)  # rank 1 waits here
            update(loss_of())
            time.sleep(3 * (RANK == 0 and step in (10, 20)))
        finish()
    """
    time = cuda.train(code).expect("ok").report["time"]
    assert list(map(main_use, time["ranks"])) == ["other", "averaging"], time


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
    assert list(map(main_use, job.expect("ok").report["time"]["ranks"])) == ["averaging", "compute"], job.report["time"]
