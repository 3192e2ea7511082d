"""A job is stopped for NaN when its model is lost, and only then."""

import pytest
from harness import PLAIN

from ddplaunch.nan.policy import NanState, is_lost_at_a_write, nan_states
from ddplaunch.protocol.observations import Ending, NanEvidence, RankView
from ddplaunch.protocol.verdicts import Policy

ON_NAN = {"parameters": ["weight"], "updates_on_nan": 2, "seconds_on_nan": 2.0}


def rank(number=0, *, has_ended=False, step=5, **seen):
    return RankView(number, nan=NanEvidence(step, "loss", **seen), ending=Ending("returned") if has_ended else None)


@pytest.mark.fast
@pytest.mark.parametrize(
    ("seen", "state"),
    [
        ({}, NanState.IN_DOUBT),
        ({"streak": 99}, NanState.IN_DOUBT),
        ({"streak": 100}, NanState.LOST),
        ({"is_reported": True}, NanState.LOST),
        ({"streak": 5, "is_every_loss_nan": True}, NanState.IN_DOUBT),
        ({"streak": 5, "is_every_loss_nan": True, "has_ended": True}, NanState.LOST),
        (ON_NAN, NanState.LOST),
        (ON_NAN | {"seconds_on_nan": 0.5}, NanState.NON_FINITE),
        (ON_NAN | {"seconds_on_nan": 0.5, "has_ended": True}, NanState.LOST),
        (ON_NAN | {"updates_on_nan": 0, "has_ended": True}, NanState.NON_FINITE),
        (ON_NAN | {"updates_on_nan": 0, "has_ended": True, "is_saved": True}, NanState.LOST),
        (ON_NAN | {"is_loss_finite": True}, NanState.NON_FINITE),
        (ON_NAN | {"is_rate_rising": True}, NanState.NON_FINITE),
        (ON_NAN | {"has_started_afresh": True}, NanState.NON_FINITE),
        (ON_NAN | {"is_rate_rising": True, "streak": 100}, NanState.LOST),
        (ON_NAN | {"is_loss_finite": True, "is_stopped": True}, NanState.LOST),
        (ON_NAN | {"model_began": 3, "streak": 100}, NanState.ONE_OF_SEVERAL),
        (ON_NAN | {"model_began": 100, "step": 5000}, NanState.LOST),
        (ON_NAN | {"has_sound_model": True}, NanState.ONE_OF_SEVERAL),
    ],
)
def test_the_states(seen, state):
    assert nan_states([rank(**seen), RankView(1, exit_code=0)], Policy()) == {0: state, 1: NanState.SOUND}


@pytest.mark.fast
@pytest.mark.parametrize(("seconds", "state"), [(5.0, NanState.NON_FINITE), (40.0, NanState.LOST)])
def test_a_peer_that_has_not_begun_to_train_is_given_time(seconds, state):
    assert nan_states([rank(**ON_NAN | {"seconds_on_nan": seconds}), RankView(1)], Policy())[0] is state


@pytest.mark.fast
@pytest.mark.parametrize(("steps", "state"), [(6, NanState.LOST), (7, NanState.LOST), (50, NanState.ONE_OF_SEVERAL)])
def test_a_peer_that_stays_finite_trains_a_model_of_its_own(steps, state):
    assert nan_states([rank(**ON_NAN), RankView(1, backwards=steps, forwards=steps)], Policy())[0] is state


@pytest.mark.fast
@pytest.mark.parametrize(
    ("seen", "steps_before", "is_by_last_update", "is_lost"),
    [
        ({}, 0, False, True),
        ({"is_rate_rising": True}, 0, False, True),
        ({"is_loss_finite": True}, 0, True, True),
        ({"is_loss_finite": True}, 0, False, False),
        ({"has_sound_model": True}, 0, True, False),
        ({"has_started_afresh": True}, 0, True, False),
        ({"model_began": 3}, 0, True, False),
        ({}, 3, True, False),
    ],
)
def test_who_is_stopped_before_a_write(seen, steps_before, is_by_last_update, is_lost):
    assert is_lost_at_a_write(rank(**seen).nan, steps_before, is_by_last_update=is_by_last_update) == is_lost


FIT = """
    import torch
    def fit(rate, steps=150):
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=rate)
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
        torch.save(model.state_dict(), f"{RANK}.pt")
"""


@pytest.mark.parametrize(
    ("sweep", "n"),
    [
        ("[fit(rate) for rate in (0.01, 1e9, 0.02)]", 1),
        ("[fit(rate) for rate in (0.01, 1e9)]", 1),
        ("fit([0.01, 1e9][RANK])", 2),
    ],
    ids=["one after another", "the last", "one on each rank"],
)
def test_a_sweep_with_a_diverging_trial_finishes_with_its_own_files(lab, sweep, n):
    job = lab.plain(f"{FIT}    {sweep}", n=n).expect("ok")
    assert sorted(path.name for path in lab.folder.glob("*.pt")) == [f"{rank}.pt" for rank in range(n)], job.err
    assert (lab.folder / "before-nan-0.pt.kept").exists() == (n == 1)


@pytest.mark.parametrize(("rates", "kind"), [((0.01, 1e9, 0.02), "ok"), ((1e9,), "nan")], ids=["a sweep", "alone"])
@pytest.mark.parametrize("spawns", [True, False], ids=["workers", "commands"])
def test_trials_in_processes_of_their_own(lab, rates, kind, spawns):
    code = f"""{FIT}
    def trial(_, rate):
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        fit(float(rate), steps={150 if len(rates) > 1 else 20})
    for rate in sys.argv[1:]:
        torch.multiprocessing.start_processes(trial, [rate], start_method="fork") if {spawns} else trial(0, rate)
    """
    script = lab.write(code, preamble=PLAIN)
    commands = ["--no-python", "sh", "-c", "; ".join(f"python {script} {rate}" for rate in rates)]
    lab.start("--nproc", 1, *([script, *rates] if spawns else commands)).expect(kind)
    assert [path.name for path in lab.folder.glob("*.pt")] == ["0.pt"]


def test_a_sweep_that_draws_one_models_weights_anew(lab):
    code = """
        for rate in (0.01, 1e9, 0.02):
            model.module.reset_parameters()
            optimizer = torch.optim.SGD(model.parameters(), lr=rate)
            for _ in range(150):
                update(loss_of())
    """
    lab.ddp(code, n=1).expect("ok")


def test_many_fits_under_a_finite_loss_finish_and_replace_their_earlier_results(lab):
    code = """
        import torch
        fits = torch.nn.Parameter(torch.ones(8))
        optimizer = torch.optim.SGD([fits], lr=0.01)
        torch.save(fits.data, "early.pt"), torch.save(fits.data, "final.pt")
        for step in range(30):
            optimizer.zero_grad()
            fits.square().nansum().backward()
            fits.grad[3] = torch.nan
            optimizer.step()
            step == 10 and sys.argv[1:] and torch.save(fits.data, "early.pt")
        torch.save(fits.data, "final.pt")
        os.system("cp final.pt expected")
    """
    for words in ([], ["early"]):
        job = lab.start(lab.write(code, preamble=PLAIN), *words).expect("ok")
        assert (lab.folder / "final.pt").read_bytes() == (lab.folder / "expected").read_bytes()
        assert "NaN" in job.err and "dropped or restored" not in job.err


def test_a_run_that_resumes_from_ruined_weights_fails_the_smoke_test(lab):
    code = """
        model.load_state_dict({name: value * torch.nan for name, value in model.state_dict().items()})
        while True:
            update(loss_of())
    """
    lab.ddp(code, "--smoke").expect("nan", [0, 1], "not finite even before the first step")


def test_nan_is_seen_under_a_dispatch_mode(lab):
    code = """
        from torch.utils.flop_counter import FlopCounterMode
        with FlopCounterMode(display=False):
            for step in range(10**9):
                update(loss_of(torch.nan if step == 3 else 1))
    """
    lab.ddp(code, n=1).expect("nan", [0], "in step 3")
