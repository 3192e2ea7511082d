"""--check scaling: its judgement on made-up measurements, its dealing, and a few real jobs."""

import pytest
import stand_in
import torch
from hypothesis import strategies as st
from seeded import given

from ddplaunch.rehearsal.lightning_devices import devices_for
from ddplaunch.rehearsal.scaling.compare import Measured, compare
from ddplaunch.rehearsal.scaling.dealing import deal
from ddplaunch.rehearsal.scaling.experiment import factors
from ddplaunch.rehearsal.scaling.records import Difference, GatherCall, Steps
from ddplaunch.rehearsal.scaling.words import at_scale

SAME, HALF, TWICE, OTHER = (
    Difference(1e-7, 1, 1e-7),
    Difference(0.5, 0.5, 0),
    Difference(1, 2, 0),
    Difference(0.2, 1.1, 0.2),
)


def judged(own=SAME, dealt=None, same_batch=SAME, reordered=SAME, gathers=(), ranks=SAME):
    steps = Steps(passes=[1, 2, 3], gathers=[GatherCall(None, *fields) for fields in gathers])
    return compare(Measured([own], SAME, reordered, dealt or own, dealt or own, same_batch, ranks), steps, steps, 8)


@pytest.mark.fast
@pytest.mark.parametrize(
    ("measured", "cause"),
    [
        ({"own": HALF, "same_batch": HALF}, "factor"),
        ({"own": HALF, "same_batch": HALF, "gathers": [(False, True)]}, "factor"),
        ({"own": OTHER, "ranks": OTHER}, "not_averaged"),
        ({"own": HALF}, "sum"),
        ({"own": OTHER}, "mean_of_means"),
        ({"own": OTHER, "gathers": [(False, True)]}, "mean_of_means"),
        ({"dealt": OTHER}, "mean_of_means"),
        ({"own": OTHER, "same_batch": TWICE}, "mean_of_means"),
        ({"own": HALF, "same_batch": OTHER, "gathers": [(False, True)]}, "gather_without_gradient"),
        ({"own": OTHER, "same_batch": OTHER}, "split"),
    ],
)
def test_the_experiments_tell_the_causes_apart(measured, cause):
    assert judged(**measured).findings[0].facts[0].cause == cause


@pytest.mark.fast
def test_noise_is_neither_a_finding_nor_held():
    assert judged(same_batch=TWICE).state == "held"  # a sum, rightly multiplied by the ranks
    outcome = judged(own=OTHER, reordered=Difference(0.01, 1, 0.01))
    assert (outcome.state, outcome.findings) == ("not_checked", [])


def test_a_factor_for_each_tensor_must_be_the_same_in_both_updates(tmp_path):
    def fitted(*scales):
        references = torch.arange(1.0, 9.0).view(2, 4)
        paths = [tmp_path / str(number) for number in range(4)]
        for path, values in zip(paths, [*references * torch.tensor(scales), *references], strict=True):
            values.numpy().tofile(path)
        return factors(paths[:2], paths[2:], [3, 1])

    steady = fitted([0.5, 0.5, 0.5, 1], [0.5, 0.5, 0.5, 1])
    assert (steady.lowest, steady.highest, steady.rest) == (0.5, 1, 0)
    assert fitted([0.5, 0.5, 0.5, 1], [0.5, 0.5, 0.5, 2]).rest > 0.1


def steps_of(batch, epoch, rates, base_rate=0.1):
    rates = [[rate] for rate in rates]
    return Steps(draws=[2, 4, 6], passes=[2, 4, 6], batch=batch, epoch=epoch, rates=rates, base_rates=[base_rate])


@pytest.mark.fast
def test_what_changes_with_the_ranks_is_said():
    one = steps_of(8, 50, [0.1] * 3)
    assert at_scale(one, steps_of(8, 25, [0.2] * 3), 8).endswith(
        "batch grows from 16 to 128 samples; an epoch shrinks from 25 to about 4 updates; "
        "the learning rate grows from 0.1 to 0.8."
    )
    assert at_scale(one, steps_of(4, 50, [0.14] * 3), 8).endswith(
        "batch stays 16 samples; an epoch stays 25 updates; the learning rate goes from 0.1 to 0.14 on 2."
    )


@pytest.mark.fast
def test_the_rest_of_a_resumed_epoch_is_not_called_an_epoch():
    assert "epoch" not in at_scale(steps_of(8, 24, [0.1] * 3), steps_of(8, 24, [0.1] * 3), 8)


@pytest.mark.fast
@pytest.mark.parametrize(("base_rate", "notes"), [(0.1, []), (0.2, ["rate_depends_on_ranks"])])
def test_a_shorter_schedule_is_not_another_learning_rate(base_rate, notes):
    one, two = steps_of(8, 50, [0.1, 0.099, 0.098]), steps_of(8, 25, [0.1, 0.098, 0.096], base_rate)
    outcome = compare(Measured([SAME], *[SAME] * 6), two, one, 8)
    assert [finding.kind for finding in outcome.findings] == notes


@pytest.mark.fast
def test_lightning_gets_the_checks_ranks_unless_the_real_job_would_fail_too():
    assert [devices_for(asked, 2, 8) for asked in ("auto", -1, 8, "8", list(range(8)), 4, 1)] == [2] * 5 + [4, 1]
    assert devices_for(4, 1, 0) == devices_for(2, 1, 8) == 1


@given(st.lists(st.lists(st.lists(st.text(), min_size=1, max_size=5), min_size=2, max_size=2), min_size=1, max_size=3))
def test_dealing_keeps_every_sample_and_every_batchs_size(batches):
    dealt = list(zip(*(deal("by_length_in_update", batches, rank) for rank in (0, 1)), strict=True))
    before, after = ([sample for draw in draws for batch in draw for sample in batch] for draws in (batches, dealt))
    assert sorted(after) == sorted(before) and list(map(len, after)) == sorted(map(len, after))
    assert [list(map(len, draw)) for draw in dealt] == [list(map(len, draw)) for draw in batches]
    assert list(map(sorted, deal("all_reordered", batches, 0))) == list(map(sorted, deal("all", batches, 0)))


TRAINER = """
    import torch, torch.distributed as dist
    import sys
    from torch import nn
    from torch.nn.functional import cross_entropy
    dist.init_process_group("nccl")
    torch.cuda.set_device(dist.get_rank())
    ranks = dist.get_world_size()
    torch.manual_seed(0)
    data = [{"tokens": torch.randint(1, 9, (2 + n % 11,))} for n in range(200)]
    def collate(rows):
        return {"tokens": nn.utils.rnn.pad_sequence([row["tokens"] for row in rows], batch_first=True)}
    torch.seed()
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(9, 4), nn.Dropout(), nn.Linear(4, 9)).cuda())
    optimizer = torch.optim.SGD(model.parameters(), 0.1 * ranks)
    def of_all_tokens(x):
        dist.all_reduce(count := (x > 0).sum())
        return cross_entropy(model(x).flatten(0, 1), x.flatten(), ignore_index=0, reduction="sum") * ranks / count
    def divided_again(x):
        return of_all_tokens(x) / ranks
    def over_a_fixed_size(x):
        return model(x[:, 0]).square().sum() / 4
    def mixed_now_and_then(x):
        return of_all_tokens(x) + (model(x[:, :2]) * model(x.flip(0)[:, :2])).mean() * (step == 0)
    def noisy(x):
        return (model(x[:, 0]) * torch.randn(len(x), 9)).mean()
    def gathered(x):
        own = model(x[:, 0])
        dist.all_gather(parts := [torch.empty_like(own) for _ in range(ranks)], own)
        parts[dist.get_rank()] = own
        return (torch.cat(parts) @ torch.cat(parts).T).logsumexp(1).mean()
    sampler = torch.utils.data.DistributedSampler(data)
    for step, batch in enumerate(torch.utils.data.DataLoader(data, 4, sampler=sampler, collate_fn=collate, num_workers=1)):
        def closure():
            globals()[sys.argv[1]](batch["tokens"].cuda()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizer.step(closure=closure if sys.argv[1] == "of_all_tokens" else closure())  # as Lightning does, or before
        optimizer.zero_grad()
        torch.save(model.state_dict(), f"last{dist.get_rank()}.pt")
"""


@pytest.mark.parametrize(
    ("loss", "state", "says"),
    [
        ("of_all_tokens", "held", "the learning rate depends on the ranks: 0.2 on 2 and 0.1 on 1"),
        ("mixed_now_and_then", "not_checked", "turn off what depends on a row's place in its batch"),
        ("noisy", "not_checked", "its step draws random numbers"),
        ("divided_again", "found", "it is 0.125 times on 8 ranks. SGD does not cancel"),
        ("over_a_fixed_size", "not_checked", "undecided"),
        ("gathered", "found", "passes no gradient back"),
    ],
)
def test_a_real_job(lab, loss, state, says):
    job = lab.start("--check", "scaling", "--nproc", 8, lab.write(TRAINER), loss)
    job.expect("finding" if state == "found" else "ok", None, says, code=66)
    assert [(coverage["kind"], coverage["state"]) for coverage in job.report["coverage"]] == [
        ("scaling_differs", state)
    ]
    assert not [*lab.folder.glob("*.pt"), *lab.folder.rglob("*.pickle")]


def test_gradients_that_are_cleared_before_a_second_optimizer_steps_are_compared(lab):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        data = torch.arange(400.0).view(100, 4).cos()
        unwrapped, head = torch.nn.Linear(4, 4), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizers = [torch.optim.SGD(part.parameters(), 0.1) for part in (unwrapped, head)]
        for at, rows in enumerate(torch.utils.data.DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data))):
            (head(unwrapped(rows)).square().mean() / 2).backward()
            if at % 2:
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=False)
    """
    lab.start("--check", "scaling", lab.write(script)).expect("finding", None, "they are not averaged", code=66)


def test_scaling_is_checked_after_resuming_has_crashed(lab):
    script = TRAINER.replace("    ranks =", '    assert "--resume" not in sys.argv\n    ranks =')
    flags = "--check", "all", "--restart-args=--resume"
    job = lab.start(*flags, lab.write(script), "of_all_tokens").expect("crash", None, "prints or logs were not")
    assert [row["state"] for row in job.report["rehearsal"]["rows"]] == ["ok", "failed", "ok"]


@pytest.mark.nccl
def test_on_gpus(lab):
    lab.env |= stand_in.variables(lab.folder / "machine")
    job = lab.start("--check", "scaling", lab.write(TRAINER), "divided_again").expect("finding", code=66)
    assert "0.50 times" in job.screen and "on the CPU" not in job.err


@pytest.mark.fast
@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--check", "speed"], "resume"),
        (["--check", "all", "--max-steps", 3], "leave out --max-steps"),
        (["--require", "scaling_differs"], "needs --check scaling"),
        (["--check", "resume", "--nnodes", 2], "one node"),
    ],
)
def test_flags_that_do_not_fit_are_refused(lab, flags, says):
    job = lab.run(*flags, lab.write(""))
    assert job.code == 2 and says in job.err
