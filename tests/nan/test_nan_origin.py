"""Where a NaN was born: the search and the tracer on their own, then whole jobs."""

import math
import random
import weakref
from types import SimpleNamespace

import pytest
import torch
from harness import needs_recent_torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ddplaunch.nan.origin import graph
from ddplaunch.nan.origin.judge import growth
from ddplaunch.nan.origin.trace import Tracer
from ddplaunch.nan.origin.words import words_for_origin
from ddplaunch.probe.patching import wrapper_for
from ddplaunch.probe.postmortem.names import modules_in_sight, names_by_id
from ddplaunch.probe.shield import Shield
from ddplaunch.probe.tensors.gate import Gate
from ddplaunch.protocol.facts import NanOrigin
from ddplaunch.protocol.nan_origin import Origin

ROW = torch.eye(4, dtype=torch.bool)[0][:, None]
CAUSAL = torch.ones(4, 4, dtype=torch.bool).triu(1)


class Blow(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * torch.nan


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def network(function):
    torch.manual_seed(0)
    parts = {"first": nn.Linear(4, 4), "middle": Between(function), "last": nn.Linear(4, 4)}
    model = nn.Sequential()
    for name, part in parts.items():
        model.add_module(name, part)
    return model


def said(origin):
    return " ".join(words_for_origin(NanOrigin(**vars(origin))).details)


def searched(loss):
    operation, infinity, parameter = graph.search(loss, loss.item(), names_by_id(modules_in_sight([])), math.inf)
    return Origin("weights" if parameter else "forward", 0, 0, False, None, [], operation, infinity, parameter)


def traced(model, monkeypatch):
    told = []
    shield = Shield(pytest.fail)
    tracer = Tracer(SimpleNamespace(channel=True), shield, Gate(shield), lambda loss, describe: told.append(describe()))
    monkeypatch.setattr(nn.Module, "_call_impl", wrapper_for(nn.Module._call_impl, tracer.hooks()[0], shield))
    with tracer:
        loss = model(torch.randn(4, 4)).square().mean()
        tracer.backward_begins([loss])
        loss.backward()
    return told[0] if told else None


def masked_away(x):
    return torch.where(x > 0, x.detach().log(), x)


FORWARD = {
    "masked row": (lambda x: x.masked_fill(ROW, -torch.inf).softmax(-1), "softmax", "all -inf"),
    "added mask": (lambda x: (x + torch.where(ROW, -torch.inf, 0)).log_softmax(-1), "log_softmax", "all -inf"),
    "log": (lambda x: (x - 9).log(), "log", "negative"),
    "log1p": (lambda x: (x - 9).log1p(), "log1p", "negative"),
    "root": (lambda x: (x - 9).sqrt(), "sqrt", "negative"),
    "power": (lambda x: (x - 9) ** 0.5, "pow", "fractional"),
    "zero over zero": (lambda x: (x * 0) / (x * 0).sum(), "div", "0/0"),
    "entropy": (lambda x: x.relu() * x.relu().log(), "mul", "the log of 0"),
    "empty mean": (lambda x: x + x[x > 99].mean(), "mean", "no elements"),
    "one element": (lambda x: x + x[:, :1].std(1, keepdim=True), "std", "single"),
    "arc": (lambda x: (x + 9).acos(), "acos", "outside"),
    "no labels": (lambda x: x + functional.nll_loss(x, torch.full([4], -100)), "nll_loss", "all are ignored"),
    "beside a harmless one": (lambda x: (masked_away(x) - 9).sqrt(), "sqrt", "negative"),
}


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize(("function", "name", "reason"), FORWARD.values(), ids=FORWARD)
@needs_recent_torch
def test_an_operation_is_named_by_the_graph_and_by_the_tracer(function, name, reason, monkeypatch):
    model = network(function)
    origin = searched(model(torch.randn(4, 4)).square().mean())
    assert (origin.operation.name, origin.operation.after, origin.operation.before) == (name, "first", "last")
    assert reason in said(origin)
    origin = traced(model, monkeypatch)
    assert (origin.kind, origin.operation.name, origin.operation.module) == ("forward", name, "middle")
    assert reason in said(origin) and origin.operation.frame.line == function.__code__.co_firstlineno


BACKWARD = {
    "root of 0": (lambda x: x + (x * 0).sqrt(), "backward pass of sqrt"),
    "behind where": (lambda x: torch.where(x > 0, x.sqrt(), x), "backward pass of sqrt"),
    "masked in the forward pass only": (
        lambda x: torch.where(x > 9, x * (x.detach() - 9).log(), x),
        "NaN came from log",
    ),
    "custom": (lambda x: Blow.apply(x), "backward pass of Blow"),
    "checkpointed": (lambda x: checkpoint(lambda y: y + (y * 0).sqrt(), x, use_reentrant=False), "pass of sqrt"),
}


@pytest.mark.parametrize(("function", "says"), BACKWARD.values(), ids=BACKWARD)
@needs_recent_torch
def test_the_tracer_names_the_forward_line_of_a_bad_gradient(function, says, monkeypatch):
    origin = traced(network(function), monkeypatch)
    assert origin.kind == "backward" and f"{says}, in middle" in said(origin)


HARMLESS = {
    "causal mask": lambda x: x.masked_fill(CAUSAL, -torch.inf).softmax(-1),
    "masked away": masked_away,
    "mended in place": lambda x: x + (x.detach() - 9).log_().nan_to_num_(),
    "gradient masked away": lambda x: x.relu().sqrt(),
    "vmap": lambda x: torch.vmap(torch.tanh)(x) + torch.func.grad(torch.sum)(x),
    "uninitialised": lambda x: x + torch.empty(4).fill_(1),
}


@pytest.mark.parametrize("function", HARMLESS.values(), ids=HARMLESS)
def test_what_reaches_neither_loss_nor_gradient_is_no_origin(function, monkeypatch):
    assert traced(network(function), monkeypatch) is None


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_tracing_leaves_a_frozen_encoder_on_its_fast_path(monkeypatch):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, batch_first=True), 1).eval().requires_grad_(False)
    tokens, results = torch.randn(3, 4, 4), []
    model = network(lambda x: x + (results.append(encoder(tokens, src_key_padding_mask=CAUSAL[:3])) or 0))
    model(torch.randn(4, 4))
    assert traced(model, monkeypatch) is None and results[0].equal(results[1])


def test_the_search_runs_nothing_again_and_keeps_nothing():
    calls, kept = [], []

    def block(x):
        calls.append(1)
        return (x - 9).log().tanh()

    model = network(lambda x: kept.append(weakref.ref(x)) or checkpoint(block, x, use_reentrant=False))
    origin = searched(model(torch.randn(4, 4)).square().mean())
    assert calls == [1] and kept[0]() is None
    assert not origin.operation.is_certain and "was born" not in said(origin).replace(
        "Most likely the NaN was born", ""
    )


def test_a_bad_parameter_is_named_and_a_long_search_gives_up():
    model = network(torch.tanh)
    model.last.bias.data[0] = torch.nan
    loss = model(torch.randn(4, 4)).sum()
    assert searched(loss).parameter == "last.bias"
    with pytest.raises(graph.TooLong):
        graph.search(loss, math.nan, {}, deadline=0)


def test_only_a_loss_that_runs_away_is_divergence():
    seeded = random.Random(0)
    for _ in range(500):
        spread = seeded.choice([0.05, 0.3, 1])
        noisy = [5 * 0.99**step * seeded.lognormvariate(0, spread) for step in range(seeded.randint(1, 200))]
        assert not growth(noisy) and not growth([*noisy, 1e9]) and not growth([-loss for loss in noisy])
        assert growth([*noisy, 1e4, 1e8, 1e16, math.inf])
    assert growth([2.0] * 50 + [2 * 1.1**step for step in range(30)])
    assert not growth([1.0] * 50 + [9.0] * 50)


LOADER = """
    data = torch.utils.data.Subset([(torch.ones(4), torch.tensor([torch.nan if at == 77 else 1.0])) for at in range(128)], range(64, 128))
    batches = torch.utils.data.DataLoader(data, 2, sampler=torch.utils.data.DistributedSampler(data, shuffle=False), num_workers=WORKERS)
"""


@pytest.mark.parametrize("workers", [1, 0])
def test_a_label_is_found_by_its_index_and_counted_in_updates(lab, workers):
    code = """
    while True:
        for number, (x, y) in enumerate(batches):
            (model(x) - y).square().mean().backward()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()
                if RANK == 0:
                    torch.save(model.state_dict(), "draft.pt")
                    os.replace("draft.pt", "last.pt")
    """
    job = lab.ddp(LOADER.replace("WORKERS", str(workers)) + code)
    job.expect(
        "nan", [1], "in update 1, backward pass 3", "index 77 holds NaN in batch[1]", "last.pt, saved after 1 update"
    )
    assert job.verdict["facts"]["nan_origin"]["sample"]["indices"] == [77]


@needs_recent_torch
def test_tracing_begins_at_its_step_and_tells_the_rank_of_a_gradient_under_fsdp2_and_autocast(lab):
    code = """
        from torch.distributed.fsdp import fully_shard
        sharded = fully_shard(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)))
        optimizer = torch.optim.SGD(sharded.parameters(), lr=0.01)
        for step in range(10**9):
            assert torch._C._len_torch_function_stack() == (step >= 3)
            with torch.autocast("cpu"):
                loss = sharded(torch.randn(2, 4)).square().mean()
                loss = loss + (loss * ((RANK, step) != (1, 5))).sqrt()
            update(loss)
    """
    job = lab.ddp(code, "--trace-nan-from", 3).expect("nan", [1], "in step 5", "backward pass of sqrt")
    assert job.verdict["where"] == lab.line(".sqrt()")


def test_a_scalers_overflow_is_no_origin_and_a_skipped_loss_is_a_finding(lab):
    code = """
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
        compiled = torch.compile(lambda x: x.log(), backend="eager")
        for step in range(30):
            optimizer.zero_grad()
            loss = loss_of(100)
            if step == 20 and compiled(-loss).isnan():
                continue
            scaler.scale(loss / 100).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 2.0**127
    """
    job = lab.ddp(code.replace("isnan()", "isnan().item()"), "--trace-nan", n=1).expect("ok")
    (finding,) = job.report["findings"]
    assert (finding["kind"], finding["where"]) == ("nan_traced", lab.line("x.log()"))


@needs_recent_torch
def test_a_script_that_checks_its_loss_is_told_the_origin(lab):
    code = """
        for step in range(9):
            loss = (loss_of() - 99 * ((RANK, step) == (1, 4))).sqrt()
            assert loss.isfinite()
            update(loss)
    """
    lab.ddp(code).expect("crash", [1], "born in sqrt", "--trace-nan-from 3")


def test_an_operation_stands_beside_a_missing_label_and_a_loss_that_is_ramped_up(lab):
    code = """
        for step, (x, y) in enumerate(torch.utils.data.DataLoader([(torch.ones(4), torch.tensor([torch.nan]))] * 999, 2)):
            update((model(x).square() + 1 - 99 * (step == 40)).sqrt().mean() + 1.2**step)
    """
    lab.ddp(code, n=1).expect("nan", [0], "born in sqrt", "may be the cause instead", "the loss had grown")


def test_divergence_names_a_checkpoint_from_before_it(lab):
    code = """
        for step in range(10**9):
            optimizer.param_groups[0]["lr"] = 0.01 if step < 20 else 30.0
            update(loss_of())
            if RANK == 0 and step in (9, 24):
                torch.save(model.state_dict(), f"step{step}.pt")
    """
    job = lab.ddp(code).expect("nan", None, "Training diverged", "learning rate (now 30)", "step9.pt, saved after 10")
    assert "--on-nan skip" not in job.screen
