"""A loss on a GPU is read without waiting, so it arrives a step late or more."""

import sys

import pytest
from harness import ROOT

pytestmark = pytest.mark.nccl


@pytest.mark.parametrize(
    ("report", "step"), [("pass", 40), ("ddplaunch.report(loss=loss)", 7)], ids=["seen", "reported"]
)
def test_a_nan_loss_is_traced_to_its_rank_step_and_line(cuda, report, step):
    code = f"""
        import ddplaunch
        for step in range(10**9):
            keep_gpu_busy(0.05)
            update(loss := loss_of(torch.nan if (RANK, step) == (2, {step}) else 1))
            {report}
    """
    cuda.train(code, n=3).expect("nan", [2], f"in step {step}", cuda.lab.line("loss.backward()"))


def test_a_nan_gradient_is_not_taken_for_the_next_steps_loss(cuda):
    job = cuda.train("""
        for step in range(10**9):
            keep_gpu_busy(0.05)
            loss = loss_of()
            update(loss + (loss * 0).sqrt() if (RANK, step) == (1, 7) else loss)
    """)
    job.expect("nan", [0, 1], "NaN gradient", "in step 7")


@pytest.mark.telling
def test_the_checkpoint_is_kept_though_the_loss_has_not_arrived(cuda):
    job = cuda.train("""
        for step in range(10**9):
            keep_gpu_busy(0.2)
            update(loss_of(torch.nan if (RANK, step) == (1, 3) else 1))
            RANK or torch.save(model.state_dict(), "last.pt")
    """)
    job.expect("nan", [1], "in step 3", "before it saved them to", "The last good checkpoint is")
    import torch

    assert torch.load(cuda.lab.folder / "last.pt", map_location="cpu")["module.weight"].isfinite().all()


def test_a_large_copy_on_the_cpu_is_judged_by_the_weights_on_the_gpu(cuda):
    code = """
        def main():
            model = torch.nn.Linear(4, 1).cuda()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for step in range(3):
                loss = model(torch.ones(4).cuda()).sum()
                (loss + (loss * 0).sqrt() if step == 2 else loss).backward()
                optimizer.step()
                state = {name: value.cpu() for name, value in model.state_dict().items()}
                torch.save(state | {"frozen": torch.ones(20_000_000)}, "last.pt")
        del model, optimizer
        main()
    """
    cuda.train(code, n=1).expect("nan", [0], "before it saved them to")


@pytest.mark.parametrize(
    "save",
    [
        "torch.cuda.synchronize(); state = model.state_dict(); step and os.remove('last'); torch.save(state, 'last')",
        "dcp.async_save(model.state_dict(), checkpoint_id='last', process_group=on_cpu).result()",
    ],
    ids=["deleted first", "async_save"],
)
def test_a_loss_that_has_arrived_stops_the_job_before_other_writes(cuda, save):
    code = f"""
        import torch.distributed.checkpoint as dcp
        on_cpu = dist.new_group(backend="gloo")
        for step in range(10**9):
            update(loss := loss_of(torch.nan if step == 3 else 1))
            {save}
    """
    cuda.train(code, n=1).expect("nan", [0], "in step 3", "/last, saved after 3 steps")


@pytest.mark.stand_in
def test_jobs_that_are_ruined_or_killed_at_random_moments(lab):
    script, tests = ROOT / "scripts/ruin/main.py", ROOT / "tests"
    flags = ["--rounds", 4, "--backend", "nccl", "--savers", "in_place", "copied", "rotated", "distributed"]
    job = lab.run(script, *flags, launcher=[sys.executable], env={"PYTHONPATH": f"{tests}:{ROOT}"})
    assert job.code == 0 and "ddplaunch: 4 of 4 rounds" in job.out, job.out + job.err


def test_a_scaler_that_drops_every_step_runs_out_of_patience(cuda):
    code = """
        scaler = torch.amp.GradScaler("cuda")
        while True:
            optimizer.zero_grad()
            loss = loss_of()
            scaler.scale(loss + (loss * 0).sqrt()).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    cuda.train(code, "--nan-patience", 20).expect("nan", None, "20 steps in a row")


def test_skip_drops_an_update_and_leaves_a_captured_one_alone(cuda):
    code = """
        for step in range(6):
            update(loss_of(torch.nan if (RANK, step) == (1, 3) else 1))
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            optimizer.step()
        graph.replay()
        assert model.module.weight.isfinite().all()
        finish()
    """
    job = cuda.train(code, "--on-nan", "skip").expect("ok", [], "Dropped 1 step")
    assert any("CUDA graph" in warning for warning in job.report["warnings"])


SAMPLES = """
    del batch
    data = [torch.full([4], torch.nan if at == 13 else 1.0) for at in range(64)]
    loader = torch.utils.data.DataLoader(data, 2, sampler=torch.utils.data.DistributedSampler(data, shuffle=False))
"""


# `loss.item()` does not wait for the probe's copy of the loss, which is on another stream and can be late under load.
@pytest.mark.parametrize(
    ("logging", "says"),
    [("torch.cuda.synchronize()", "sample with index 13 holds NaN"), ("del x", "had the indices 13, 15")],
    ids=["waits in each step", "host ahead"],
)
def test_what_can_still_be_said_of_a_sample(cuda, logging, says):
    code = f"""
    while True:
        for x in loader:
            x = x.to(device)
            keep_gpu_busy(0.3)
            update(loss := model(x).square().mean())
            {logging}
    """
    cuda.train(SAMPLES + code).expect("nan", [1], "in step 3", says)


def test_a_sample_is_named_long_after_the_first_windows(cuda):
    job = cuda.train("""
        data = [torch.full([4], torch.nan if at == 303 else 1.0) for at in range(800)]
        sampler = torch.utils.data.DistributedSampler(data, shuffle=False)
        del batch
        for step, x in enumerate(torch.utils.data.DataLoader(data, 2, sampler=sampler)):
            x = x.to(device)
            update(loss := model(x).square().mean())
            torch.cuda.synchronize()
    """)
    job.expect("nan", [1], "in step 75", "sample with index 303 holds NaN", cuda.lab.line("loss.backward()"))


@pytest.mark.parametrize(
    ("check", "flags", "kind", "says"),
    [
        ("pass", [], "nan", "--trace-nan-from 4"),
        ("loss.isfinite().item() or sys.exit(1)", [], "crash", "born in sqrt"),
        ("pass", ["--trace-nan"], "nan", "born in sqrt"),
    ],
    ids=["gone", "checked by the script", "traced"],
)
def test_what_can_still_be_said_of_an_operation(cuda, check, flags, kind, says):
    code = f"""
        for step in range(10**9):
            keep_gpu_busy(0.05)
            loss = (loss_of() - 99 * ((RANK, step) == (1, 5))).sqrt()
            {check}
            update(loss)
    """
    cuda.train(code, *flags).expect(kind, [1], says)
