"""Steps that are alike are only counted. Most other tests have too few steps to get there."""

import json

import pytest
from harness import DDP, TORCHRUN, free_port

PROBE = """
    probe = sys.modules["_ddplaunch.probe.bootstrap"].probe
"""

# Both ranks do the same, and rank 1's probe is kept out of the routine.
RANDOM_STEPS = """
    import json, random
    from ddplaunch.protocol import counters
    if RANK == 1:
        type(probe.routine).expects = type(probe.routine).reading = property(lambda _: None, lambda *_: None)
    torch.manual_seed(0)
    chance, states, routine = random.Random(SEED), [], 0
    data = torch.utils.data.TensorDataset(torch.randn(402, 4), torch.randn(402, 1))
    loader = torch.utils.data.DataLoader(data, 4, shuffle=True, num_workers=WORKERS, persistent_workers=WORKERS > 0)
    side = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.1)
    def note():
        values = probe.connection.page.values
        probe.timeline.catch_up()
        step = int(values[counters.BACKWARDS])
        transitions = [(*each.before, *each.after, each.count, each.last_step) for each in probe.routine.transitions()]
        counts = [values[getattr(counters, name)] for name in "FORWARDS LAST_WAS_FORWARD UPDATES LOSS EPOCHS".split()]
        updates = [probe.origins.update_of(step - back) for back in (0, 1, 7)]
        batches = probe.recent_batches.indices_of(step), probe.timeline.samples
        states.append([step, transitions, counts, updates, batches, probe.nan.losses[-3:], len(probe.log.backward_times)])
    def rarely():
        note()
        return chance.random() < 0.008
    for epoch in range(8):
        for x, y in (drawn := iter(loader)):
            routine += probe.routine.expects is not None and probe.routine.reading is not None
            if rarely():
                with torch.no_grad():
                    [model(x) for x, _ in torch.utils.data.DataLoader(data, 201)]
            if rarely():
                with torch.no_grad():
                    next(drawn, None)
            if rarely():
                with model.no_sync():
                    model(x).sum().backward()
            if rarely():
                model.module(x).sum().backward()
            if rarely():
                optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            loss = (model(x) - y).square().mean()
            if rarely():
                continue
            if rarely():
                torch.autograd.grad(loss, model.module.weight, retain_graph=True)
            if rarely():
                loss = loss + model(x).square().mean()
            loss.backward()
            if rarely():
                side.step()
            if not rarely():
                optimizer.step()
            if rarely():
                optimizer.step()
            optimizer.zero_grad()
    probe.routine.end()
    replica = probe.replicas._models[0]
    states.append([replica.updates, [(each.update, each.bypassed, each.unsynced) for each in replica.told.samples]])
    json.dump({"states": states, "routine": routine}, open(f"rank{RANK}.json", "w"))
"""


@pytest.mark.parametrize(
    ("seed", "workers"),
    [(1, 1), *(pytest.param(seed, seed % 3, marks=pytest.mark.slow) for seed in (0, *range(2, 8)))],
)
def test_the_watchers_know_the_same_with_and_without_it(lab, seed, workers):
    lab.ddp(PROBE + RANDOM_STEPS.replace("SEED", str(seed)).replace("WORKERS", str(workers))).expect("ok")
    quick, thorough = (json.loads(lab.read(f"rank{rank}.json")) for rank in (0, 1))
    assert quick["routine"] > 200 and thorough["routine"] == 0
    for ours, theirs in zip(quick["states"], thorough["states"], strict=True):
        assert ours == theirs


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
        assert step != 75 or probe.routine.expects and probe.routine.reading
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
def test_a_fault_in_the_midst_of_it(lab, fault, kind, says):
    lab.ddp(PROBE + LATE, env={"FAULT": fault}).expect(kind, [1], *says)


def test_a_frozen_clock_and_a_loader_with_its_own_iterator_train_on(lab):
    code = """
        for name in ("timeline", "close_timing", "step_hooks"):
            sys.modules[f"_ddplaunch.probe.{name}"].monotonic = lambda: 1.0  # as freezegun does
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
    run = lab.run("--nproc-per-node", 1, "train.py")
    assert run.code == 0 and "no attribute '_send_idx'" in run.err, run.err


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
