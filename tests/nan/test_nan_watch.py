"""The NaN watcher and the policy together, on lists of steps in this process."""

import math

import pytest
import torch
from in_process import InProcess

from ddplaunch.nan.policy import NanState, nan_states
from ddplaunch.protocol.observations import Ending
from ddplaunch.protocol.probe import NanSeen
from ddplaunch.protocol.verdicts import Policy

LOSSES = {
    ".": lambda loss: loss,
    "n": lambda loss: loss * math.nan,  # ruins the weights
    "h": lambda loss: loss + math.nan,  # leaves the gradient finite
    "i": lambda loss: loss + math.inf,
    "g": lambda loss: loss + (loss * 0).sqrt(),  # a NaN gradient under a finite loss
    "d": lambda loss: loss * math.nan,  # whose update is dropped
    "r": lambda loss: loss,  # after a roll-back
}


def trained(steps, **settings):
    rank, model = InProcess(nan_patience=10, **settings), torch.nn.Linear(4, 1)
    optimizer = rank.optimizer(torch.optim.SGD(model.parameters(), lr=0.01))
    for kind in steps:
        if kind == "r":
            model.reset_parameters()
        rank.backward(LOSSES[kind](model(torch.randn(2, 4)).square().mean()))
        if kind == "d":
            optimizer.zero_grad()
        rank.step(optimizer)
    rank.probe.windows.on_end()
    return rank, rank.view(ending=Ending("returned"))


@pytest.mark.parametrize(
    ("steps", "state", "first"),
    [
        ("......", NanState.SOUND, None),
        ("..iiiiiiii..", NanState.SOUND, None),
        ("..h.h...", NanState.SOUND, None),
        ("..hhhhhhhhhhhhhhhhhhhh", NanState.SOUND, None),
        ("..ddd....", NanState.SOUND, None),
        ("..n..r....", NanState.SOUND, None),
        ("....n", NanState.NON_FINITE, (4, "loss")),
        ("..n......", NanState.LOST, (2, "loss")),
        ("..g......", NanState.LOST, (2, "gradient")),
    ],
)
def test_what_a_run_of_steps_comes_to(steps, state, first):
    _, view = trained(steps)
    assert nan_states([view], Policy(nan_patience=10)) == {0: state}
    assert (view.nan and (view.nan.step, view.nan.cause)) == first


@pytest.mark.parametrize(("steps", "searches"), [("..ddd..", 0), (".." + "d" * 12, 1)])
def test_dropped_steps_are_searched_only_once_patience_has_run_out(steps, searches):
    rank, _ = trained(steps, on_nan="skip")
    assert len(rank.parts.nan._origins._found) == searches


def test_weights_without_an_optimizer_are_those_behind_the_loss():
    rank, model, bystander = InProcess(), torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)
    bystander.weight.data.fill_(math.nan)
    for step in range(6):
        rank.backward(model(torch.randn(2, 4)).sum() * (math.nan if step == 2 else 1))
        model.bias.data -= model.bias.grad
    assert rank.view().nan.parameters == ["bias"]


def test_a_scalers_good_steps_end_its_streak_beside_an_unused_scaler():
    rank, weight = InProcess(), torch.nn.Parameter(torch.ones(3))
    optimizer, scalers = rank.optimizer(torch.optim.SGD([weight], lr=0.01)), [torch.amp.GradScaler("cpu") for _ in "ab"]
    for scaler in scalers:
        rank.probe.losses.scaler_made(scaler)
    for step in range(30):
        rank.backward(scaler.scale(LOSSES["g" if step % 3 == 1 else "."](weight.sum())))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert max(message.evidence.streak for message in rank.sent if isinstance(message, NanSeen)) == 1
