import pytest

import ddplaunch


def test_reported_nan_stops_at_once_and_other_metrics_only_warn(lab):
    job = lab.plain("""
        import ddplaunch
        ddplaunch.report(loss=float("inf"), accuracy=float("nan"), note="text")
        for step in range(1, 4):
            ddplaunch.report(loss=float("nan") if (RANK, step) == (1, 3) else 1 / step)
    """)
    job.expect("nan", [1], "reported a NaN loss in step 3", "1, 0.5", "reported NaN for 'accuracy'")


@pytest.mark.parametrize(("mode", "warns"), [("warn", True), ("ignore", False)])
def test_nan_need_not_stop(lab, mode, warns):
    job = lab.ddp("for step in range(5): update(loss_of(torch.nan))\ndist.barrier()", "--on-nan", mode).expect("ok")
    assert ("NaN" in job.err) == warns


def test_the_first_rank_and_step_under_accumulation(lab):
    job = lab.ddp(
        """
        for step in range(10**9):
            loss_of(torch.nan if (RANK, step) == (2, 9) else 1).backward()
            if step % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()
    """,
        n=3,
    )
    job.expect(
        "nan", [2], "in update 2, backward pass 9", "losses before it", "weight, bias", lab.line("loss_of(torch.nan")
    )


@pytest.mark.parametrize(
    "backward",
    [
        "torch.autograd.backward([losses.mean(), losses.sum()])",
        "losses.backward(torch.ones_like(losses))",
        "model.weight.grad, model.bias.grad = torch.autograd.grad(losses.mean(), [model.weight, model.bias])",
    ],
    ids=["two losses", "a vector", "autograd.grad"],
)
def test_nan_without_ddp_an_optimizer_or_a_plain_backward(lab, backward):
    job = lab.plain(f"""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.Linear(4, 1)
        for step in range(10**9):
            losses = model(torch.randn(2, 4)).square() * (torch.nan if (RANK, step) == (1, 6) else 1)
            model.zero_grad()
            {backward}
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
                parameter.detach().sub_(parameter.grad, alpha=0.01)
    """)
    job.expect("nan", [1], "in step 6", lab.line(backward))


@pytest.mark.parametrize(("mode", "is_spoilt"), [("stop", True), ("skip", False)])
def test_batch_norm_statistics_under_a_scaler(lab, mode, is_spoilt):
    code = """
        model = DDP(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)))
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler("cpu")
        for step in range(8):
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(3, 4) * (torch.nan if step == 3 else 1)).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        print(bool(model.module[0].running_mean.isnan().any()))
    """
    job = lab.ddp(code, "--on-nan", mode, n=1).expect("ok")
    assert job.out == f"{is_spoilt}\n" and ("batch-norm statistics" in job.err) == is_spoilt


def test_a_short_job_that_trains_on_nan_to_its_end(lab):
    lab.ddp("for step in range(8): update(loss_of(torch.nan if (RANK, step) == (1, 2) else 1))").expect("nan", [1])


def test_a_scaler_that_drops_every_step_runs_out_of_patience(lab):
    job = lab.ddp(
        """
        scaler = torch.amp.GradScaler("cpu")
        while True:
            optimizer.zero_grad()
            loss = loss_of()
            scaler.scale(loss + (loss * 0).sqrt()).backward()
            scaler.step(optimizer)
            scaler.update()
    """,
        "--nan-patience",
        20,
    )
    job.expect("nan", None, "20 steps in a row")


def test_poisoned_weights_behind_a_script_that_skips_every_batch(lab):
    job = lab.ddp("""
        loss = loss_of()
        update(loss + (loss * 0).sqrt())
        while True:
            if loss_of().isfinite():
                break
    """)
    job.expect("nan", None, "NaN gradient")


@pytest.mark.parametrize("step", ["update(closure(backward=False))", "optimizer.step(closure)"])
def test_skip_equals_never_having_seen_the_batch(lab, step):
    job = lab.ddp(
        f"""
        def train(bad_step):
            global model, optimizer
            torch.manual_seed(0)
            model = DDP(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)))
            optimizer = torch.optim.AdamW(model.parameters())
            for index in [0, 1, *bad_step, 2]:
                batch = torch.randn(3, 4, generator=torch.Generator().manual_seed(2 * index + RANK))
                def closure(backward=True):
                    optimizer.zero_grad()
                    loss = model(batch * (torch.nan if (RANK, index) == (0, 9) else 1)).square().mean()
                    return (backward and loss.backward()) or loss
                {step}
            return [value.tolist() for value in model.state_dict().values()]
        assert train([9]) == train([])
        print([parameter.tolist() for parameter in model.parameters()])
    """,
        "--on-nan",
        "skip",
    )
    first, second = job.expect("ok", [], "Dropped 1 step").out.splitlines()
    assert first == second and job.report["dropped_steps"] == 1


def test_ranks_vote(lab):
    job = lab.ddp("""
        import ddplaunch
        print([ddplaunch.all_finite(1.0, {"a": torch.ones(2)}), ddplaunch.all_finite(torch.tensor([1.0]) / RANK),
               ddplaunch.all_finite(None if RANK else 1), ddplaunch.any_rank(RANK == 1), ddplaunch.any_rank(False)])
    """)
    assert job.expect("ok").out.splitlines() == ["[True, False, False, True, False]"] * 2


def test_the_api_without_a_launcher_or_a_group():
    import numpy

    with ddplaunch.phase("x", timeout=5):
        ddplaunch.beat()
        ddplaunch.report(loss=float("nan"))
    assert ddplaunch.all_finite(1, [2.0, numpy.ones(3)]) and not ddplaunch.all_finite(numpy.array([numpy.inf]))
    assert ddplaunch.any_rank(1) is True


def test_a_function_that_trains_on_nan_to_its_end(lab):
    job = lab.ddp("""
        del model, optimizer
        def main():
            model = DDP(nn.Linear(4, 1))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for step in range(12):
                (model(torch.randn(2, 4)).sum() * (torch.nan if (RANK, step) == (1, 3) else 1)).backward()
                optimizer.step()
        main()
    """)
    job.expect("nan", [1], "step 3")
