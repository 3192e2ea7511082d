"""The one path through a step: what it counts, what it costs, and what the compiler sees of it."""

import itertools
import random

import pytest
import torch
from harness import DDP, TORCHRUN, free_port, needs_recent_torch
from hypothesis import strategies as st
from in_process import InProcess
from seeded import given

from ddplaunch.probe.shield import Shield
from ddplaunch.probe.windows import Window, Windows


@given(st.lists(st.lists(st.integers(0, 30), unique=True, max_size=6).map(sorted), max_size=4))
def test_a_callback_runs_in_just_the_updates_of_its_window(bounds):
    windows, heard = Windows(Shield(pytest.fail)), [[] for _ in bounds]
    ranges = [[range(*pair) for pair in zip(edges[::2], edges[1::2], strict=False)] for edges in bounds]
    for own, log in zip(ranges, heard, strict=True):
        windows.add(Window(own, on_update=lambda _, log=log: log.append(windows.updates - 1)))
    for _ in range(40):
        windows.updates += 1
        if windows.updates >= windows.due:
            windows.update_made(None)
    assert heard == [list(itertools.chain(*own)) for own in ranges] and not windows.on_update


@pytest.mark.parametrize("seed", range(5))
def test_updates_are_counted_whatever_the_shape_of_the_loop(seed):
    rank, chance, model = InProcess(), random.Random(seed), torch.nn.Linear(4, 1)
    optimizers = [rank.optimizer(torch.optim.SGD([parameter], lr=0.01)) for parameter in model.parameters()]
    updates, is_due, updates_before = 0, False, []
    for action in ["backward", "step", *chance.choices(["backward", "step"], k=200)]:
        if action == "backward":
            rank.backward(loss := model(torch.randn(2, 4)).square().mean())
            updates_before.append(updates)
        else:
            rank.step(chance.choice(optimizers))
            updates += is_due
        is_due = action == "backward"
    assert list(rank.probe.step.updates_before) == updates_before and rank.view().updates == updates
    assert rank.passes().loss == loss.item()


def test_no_watcher_listens_to_an_ordinary_step():
    rank, model = InProcess(), torch.nn.Linear(4, 1)
    optimizer = rank.optimizer(torch.optim.SGD(model.parameters(), lr=0.01))
    for _ in range(100):
        rank.backward(model(torch.randn(2, 4)).square().mean())
        rank.step(optimizer)
    events = [
        "batch",
        "forward",
        "module_call",
        "backward",
        "outputs",
        "loss",
        "backward_end",
        "step",
        "update",
        "collective",
    ]
    assert not [event for event in events if getattr(rank.probe.windows, f"on_{event}")]


@needs_recent_torch
def test_a_backward_pass_costs_at_most_25_calls_and_compiled_ddp_is_counted(lab):
    code = """
        import gc, statistics
        from torch.distributed.fsdp import fully_shard
        def calls(model, optimizers=1, passes=1, scales=False):
            gc.collect()
            data = torch.utils.data.TensorDataset(torch.randn(400, 4), torch.randn(400, 1))
            batches, counts = iter(torch.utils.data.DataLoader(data, 2)), []
            steppers = [torch.optim.SGD(list(model.parameters())[at::optimizers], lr=0.01) for at in range(optimizers)]
            scaler = torch.amp.GradScaler("cpu", enabled=scales)
            def count(frame, event, _):
                counts[-1] += event == "call" and "/ddplaunch/" in frame.f_code.co_filename
            for _ in range(90):
                counts.append(0)
                sys.setprofile(count)
                for x, y in (next(batches) for _ in range(passes)):
                    scaler.scale(loss := (model(x) - y).square().mean()).backward()
                for each in steppers:
                    scaler.step(each)
                scaler.update()
                dist.all_reduce(loss.detach())
                sys.setprofile(None)
            return statistics.median(counts[50:]) / passes
        page = sys.modules["_ddplaunch.rank.bootstrap"].probe.connection.page.values
        compiled, before = torch.compile(model, backend="eager"), page[0]
        for _ in range(5):
            update(compiled(torch.randn(2, 4)).sum())
        assert page[0] == before + 5
        del model, compiled
        shapes = [{}, {"scales": True}, {"passes": 2}, {"optimizers": 2}]
        print(max(*(calls(DDP(nn.Linear(4, 1)), **each) for each in shapes), calls(fully_shard(nn.Linear(4, 1)))))
    """
    assert 0 < float(lab.ddp(code, n=1).expect("ok").out) <= 25


LATE = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(4, 1), nn.Linear(4, 1)
        def forward(self, x, has_head):
            return self.body(x) + (self.head(x) if has_head else 0)
    model, fault = DDP(Net()), os.environ["FAULT"]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = [{"x": torch.randn(4) * (torch.nan if (at, fault) == (303, "nan") else 1)} for at in range(400)]
    sampler = torch.utils.data.DistributedSampler(data, shuffle=False)
    for step, batch in enumerate(torch.utils.data.DataLoader(data, 2, sampler=sampler)):
        own = fault if (RANK, step) == (1, 75) else None
        loss = model(batch["x"], own != "unused").square().mean()
        if own != "skip":
            update(loss)
        dist.all_reduce(torch.ones(1))
"""


@pytest.mark.parametrize(
    ("fault", "kind", "says"),
    [
        ("skip", "desync", ["skipped a backward pass", "in step 75"]),
        ("unused", "desync", ["in step 75", "head.weight"]),
        ("nan", "nan", ["in step 75", "index 303 holds NaN in batch['x']"]),
    ],
)
def test_a_fault_long_after_the_first_windows(lab, fault, kind, says):
    lab.ddp(LATE, env={"FAULT": fault}).expect(kind, [1], *says)


def test_a_frozen_clock_and_a_loader_with_its_own_iterator_train_on(lab):
    code = """
        for name in ("probe.patching", "protocol.ring"):
            sys.modules[f"_ddplaunch.{name}"].monotonic = lambda: 1.0  # as freezegun does
        class OwnIterator(torch.utils.data.dataloader._BaseDataLoaderIter):
            def _next_data(self):
                return torch.stack([self._dataset[index] for index in self._next_index()])
        class OwnLoader(torch.utils.data.DataLoader):
            def _get_iterator(self):
                iterator = OwnIterator(self)
                iterator._prefetch_factor = 2
                return iterator
        data = torch.randn(200, 4)
        for loader in (torch.utils.data.DataLoader(data, 2), OwnLoader(data, 2, num_workers=1)):
            for x in loader:
                update(model(x).square().mean())
    """
    lab.write(code, preamble=DDP)
    assert lab.start("--nproc-per-node", 1, "train.py").expect("ok").report["ranks"][0]["updates"] == 200


def test_the_compiler_sees_nothing_of_it(lab):
    code = """
        from torch._dynamo.utils import counters
        @torch.compile(backend="eager")
        def whole_step(batches):
            x, y = next(batches)
            (model(x) - y).square().mean().backward()
            torch._dynamo.graph_break()
        data = torch.utils.data.TensorDataset(torch.randn(120, 4), torch.randn(120, 1))
        batches = iter(torch.utils.data.DataLoader(data, 2))
        for step in range(60):
            if step in (5, 59):
                open("frames", "a").write(f"{counters['frames']['total']} ")
            whole_step(batches)
            optimizer.step()
        print(dict(counters["stats"]), model.module.weight.tolist())
    """
    lab.write(code, preamble=DDP)
    ours = lab.start("--nproc-per-node", 1, "train.py").expect("ok")
    theirs = lab.run("--nproc-per-node", 1, "--master-port", free_port(), "train.py", launcher=[TORCHRUN])
    assert ours.out and ours.out == theirs.out and ours.err.count("UserWarning") == theirs.err.count("UserWarning")
    early, late, _, their_late = map(int, lab.read("frames").split())
    assert early == late <= their_late
