"""Mistakes that raise no error, and sound jobs that look like them."""

import zipfile

import pytest
from harness import DDP

DATA = """
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split
    points = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(points, points.sum(1))
    def train(loader, epochs=1):
        for epoch in range(epochs):
            for x, _ in loader:
                update(model(x).square().mean())
    def fresh():
        model = DDP(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))
        return model, torch.optim.SGD(model.parameters(), lr=0.01)
"""


def found(job):
    return {finding["kind"]: finding for finding in job.report["findings"]}


def test_each_cause_of_replicas_that_differ(lab):
    script = """
    (bypassed, first), (loaded, second), (rated, third) = fresh(), fresh(), fresh()
    RANK or loaded.load_state_dict(bypassed.state_dict())
    third.param_groups[0]["lr"] *= 1 + RANK
    for step in range(20):
        x = torch.randn(2, 4)
        with model.no_sync() if step % 2 else __import__("contextlib").nullcontext():
            sum(each(x).sum() for each in (model, bypassed.module, loaded, rated)).backward()
        for each in (optimizer, first, second, third):
            each.step()
            each.zero_grad()
    """
    job = lab.ddp(DATA + script).expect("ok", None, "but the ranks trained different models")
    causes = {finding["facts"]["replicas_differ"]["cause"]: finding["where"] for finding in job.report["findings"]}
    backward = lab.line("bypassed.module")
    assert causes == dict.fromkeys(["no_sync", "past_wrapper", "learning_rate"], backward) | {
        "loaded": lab.line("RANK or")
    }
    assert "replicas_differ" not in job.report["checked"]


def test_mistakes_with_data_and_files(lab):
    script = """
    part, _ = random_split(data, [48, 16])
    stale = torch.optim.SGD(nn.Linear(4, 1).parameters(), lr=0.01)
    optimizer = stale
    train(DataLoader(part, 2, sampler=DistributedSampler(part)), epochs=2)
    torch.save(model.state_dict(), "last.pt")
    """
    job = lab.ddp(DATA + script).expect("ok")
    lines = {
        "split_differs": "= random_split",
        "not_learning": "stale = ",
        "never_reshuffled": "(part, 2",
        "shared_file": "last.pt",
    }
    assert {kind: finding["where"] for kind, finding in found(job).items()} == {
        k: lab.line(v) for k, v in lines.items()
    }
    assert all(
        finding["ranks"] == [0, 1] and " ".join(finding["fix"].split()) in job.screen for finding in found(job).values()
    )


def test_strict_stops_at_the_first_kind_that_is_not_allowed(lab):
    script = """
    torch.save(model.state_dict(), "last.pt")
    train(DataLoader(data, 4), epochs=10**9)
    """
    job = lab.ddp(DATA + script, "--strict", "--allow", "shared-file", "--max-restarts", 1)
    job.expect("finding", [0, 1], "same batches", "DistributedSampler", "--allow same_batches", code=66)
    assert job.verdict["where"] == lab.line("DataLoader(data, 4)") and len(job.report["attempts"]) == 1
    assert found(job).keys() == {"same_batches", "shared_file"}


def test_the_same_seed_without_a_loader(lab):
    job = lab.ddp("torch.manual_seed(0)\nfor step in range(20): update(loss_of())").expect("ok", None, "Add the rank")
    assert list(found(job)) == ["same_batches"]


@pytest.mark.fast
def test_a_misspelt_kind_is_refused_with_the_list(lab):
    job = lab.plain("", "--strict", "--allow", "same_batch").wait()
    assert job.code == 2 and "'same_batch' is not one of " in job.err and "same_batches, scaling_differs" in job.err
    job = lab.plain("", "--require", "replica").wait()
    assert job.code == 2 and "'replica' is not one of replicas_differ, " in job.err


def test_a_sound_run_says_what_held_and_nothing_else(lab):
    script = """
    sampler = DistributedSampler(data)
    loader, validation = DataLoader(data, 4, sampler=sampler), DataLoader(data, 8, sampler=DistributedSampler(data))
    update(model(next(iter(loader))[0]).sum())
    for epoch in range(3):
        sampler.set_epoch(epoch)
        train(loader)
        with torch.no_grad():
            dist.all_reduce(sum(model(x).sum() for x, _ in validation))
    """
    job = lab.ddp(DATA + script, "--strict", "--require", "replicas-differ", "--require", "never_reshuffled")
    job.expect("ok", None, "25 updates of 8 samples; loss ", "Held: replicas identical")
    assert "Not checked" not in job.screen and "split_differs" in [check["kind"] for check in job.report["coverage"]]
    assert job.report["checked"] == ["replicas_differ", "not_learning", "same_batches", "never_reshuffled"]
    assert not job.report["findings"] and len(job.err[job.err.index("ddplaunch: ok") :].splitlines()) <= 4


def test_what_may_be_meant_is_a_note_and_what_is_required_must_hold(lab):
    script = """
    scale = nn.Parameter(torch.ones(()))
    optimizer.add_param_group({"params": [scale]})
    noise = torch.Generator().manual_seed(0)
    generator, generating = fresh()
    validation = DataLoader(data, 8, sampler=DistributedSampler(data, shuffle=False))
    few = TensorDataset(points[:9])
    padded = DataLoader(few, 8, sampler=DistributedSampler(few, shuffle=False))
    for x, _ in DataLoader(data, 2, sampler=DistributedSampler(data)):
        update(((model(x) * scale - generator(torch.randn(2, 4, generator=noise))) ** 2).mean())
        generating.step(), generating.zero_grad()
    with torch.no_grad():
        dist.all_reduce(sum(model.module(x).sum() for x, in padded))
        [model.module(x) for x, _ in validation]
    """
    job = lab.ddp(DATA + script, "--strict", "--require", "never_reshuffled")
    job.expect("finding", [], "never_reshuffled could not be checked: no second epoch", "Note: ", code=66)
    lines = {
        "outside_ddp": "momentum=0.9",
        "same_random_input": "generator=noise",
        "own_share": "validation = ",
        "padded_validation": "padded = ",
    }
    assert {kind: finding["where"] for kind, finding in found(job).items()} == {
        k: lab.line(v) for k, v in lines.items()
    }
    assert {finding["level"] for finding in found(job).values()} == {"note"} and "replicas_differ" not in job.report[
        "checked"
    ]


def test_mistakes_that_begin_late(lab):
    script = """
    sampler = DistributedSampler(data)
    loader = DataLoader(data, 4, sampler=sampler)
    for epoch in range(12):
        epoch < 9 and sampler.set_epoch(epoch)
        optimizer.param_groups[0]["lr"] = 0.5 if epoch == 11 and RANK else 0.01
        for x, y in loader:
            update((model(x) - torch.randn(4, 1)).square().mean())
        torch.save(1, f"{epoch}.{RANK}.pt")
    torch.save(1, "final.pt")
    """
    job = lab.ddp(DATA + script).expect("ok")
    assert found(job).keys() == {"replicas_differ", "never_reshuffled", "shared_file"}


UNWRAPPED = """
    import torch, torch._dynamo, torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    data, model = torch.randn(64, 8), torch.nn.Linear(8, 8)
    optimizer, sampler = torch.optim.SGD(model.parameters(), lr=0.01), DistributedSampler(data)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for step, x in enumerate(DataLoader(data, 4, sampler=sampler)):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            exec(sys.argv[1])
            optimizer.step()
            exec(sys.argv[2])
"""


@pytest.mark.parametrize(
    ("averaging", "state"),
    [
        ("dist.all_reduce(loss.detach())", "found"),
        ("for weight in model.parameters(): dist.all_reduce(weight.grad)", "held"),
        ("dist.all_reduce(model(data[0]).detach())", "not_checked"),  # predictions, as in co-distillation
        ("step == 3 and dist.all_gather_object([None, None], model.state_dict())", "not_checked"),
        ("step == 3 and dist.group.WORLD.allreduce([model.weight.data]).wait()", "not_checked"),
        ("|step == 5 and model.weight.data.mul_(0.5)", "not_checked"),  # as if with weights from a file
    ],
)
def test_a_model_without_a_wrapper(lab, averaging, state):
    before_step, _, after_step = averaging.partition("|")
    job = lab.start("--nproc", 2, lab.write(UNWRAPPED, preamble="import sys\n"), before_step, after_step).expect("ok")
    assert job.report["coverage"][0]["state"] == state
    assert ("but the ranks trained different models" in job.screen) == (state == "found") == bool(found(job))


@pytest.mark.parametrize(("saved", "is_warned"), [("model.state_dict()", True), ("loss", False)])
def test_one_saver_shows_that_one_model_is_meant_only_if_it_saves_weights(lab, saved, is_warned):
    script = UNWRAPPED.replace("manual_seed(0)", "manual_seed(dist.get_rank())")
    save = f"dist.get_rank() or torch.save({saved}, 'out.pt')"
    job = lab.start("--nproc", 2, lab.write(script, preamble="import sys\n"), "", save).expect("ok")
    assert ("but the ranks trained different models" in job.screen) == is_warned


def test_an_order_that_repeats_is_found_behind_any_endless_sampler(lab):
    script = """
    from torch.utils.data import BatchSampler
    class Forever:
        def __init__(self, inner):
            self.inner = inner
        def __iter__(self):
            while True:
                yield from self.inner
    class Repeating(BatchSampler):
        def __iter__(self):
            while True:
                yield from super().__iter__()
    def reshuffling(sampler):
        for epoch in range(99):
            sampler.set_epoch(epoch)
            yield from BatchSampler(sampler, 4, False)
    loaders = [
        DataLoader(data, batch_sampler=Forever(BatchSampler(DistributedSampler(data), 5, False))),
        DataLoader(data, batch_sampler=Repeating(DistributedSampler(data), 5, True)),
        DataLoader(data, batch_sampler=iter(Forever(BatchSampler(DistributedSampler(data), 4, False)))),
        DataLoader(data, 6, sampler=Forever(DistributedSampler(data))),
        DataLoader(data, batch_sampler=reshuffling(DistributedSampler(data))),
    ]
    for loader in loaders:
        for _, (x, _) in zip(range(60), loader):
            update(model(x).square().mean())
    """
    job = lab.ddp(DATA + script).expect("ok")
    lines = {lab.line(text) for text in ("=Forever(Batch", "=Repeating(", "=iter(", "=Forever(Dist")}
    assert {finding["where"] for finding in job.report["findings"]} == lines


def test_a_smoke_test_finds_a_missing_set_epoch_in_three_samples_and_in_an_endless_iterator(lab):
    script = """
    class Forever:
        def __init__(self, sampler):
            self.sampler = sampler
        def __iter__(self):
            while True:
                yield from self.sampler
    class OneIterator(DataLoader):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            object.__setattr__(self, "batch_sampler", Forever(self.batch_sampler))
            self.batches = super().__iter__()
        def __len__(self):
            return len(self.batch_sampler.sampler)
        def __iter__(self):
            for _ in range(len(self)):
                yield next(self.batches)
    sampler = DistributedSampler(data)
    loader = globals()[sys.argv[1]](data, 1, sampler=sampler)
    for epoch in range(9):
        "sound" in sys.argv and sampler.set_epoch(epoch)
        for x, _ in loader:
            update(model(x).square().mean())
            update(model(x).abs().mean())
    """
    lab.write(DATA + script, preamble=DDP)
    for loader in ("DataLoader", "OneIterator"):
        lab.start("--smoke", "train.py", loader).expect("finding", None, "gave the same order", code=66)
    assert "never_reshuffled" in lab.start("--smoke", "train.py", "OneIterator", "sound").expect("ok").report["checked"]


SOUND = {
    "ways of averaging": """
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
    (by_hand, first), (local, second), (compressed, third) = fresh(), fresh(), fresh()
    compressed.register_comm_hook(None, fp16_compress_hook)
    for step in range(30):
        x = torch.randn(2, 4)
        sum(each(x).sum() for each in (by_hand.module, local.module, compressed)).backward()
        for parameter in by_hand.parameters():
            dist.all_reduce(parameter.grad)
        for each in (first, second, third):
            each.step()
            each.zero_grad()
        for parameter in local.parameters() if step % 7 == 6 else ():
            dist.all_reduce(parameter.data.div_(2))
    """,
    "join, ignored parameters, a frozen part and master weights": """
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    DDP._set_params_and_buffers_to_ignore_for_model(net, ["1.bias"])
    own, part, mastered = DDP(net), fresh()[0], fresh()[0]
    masters = [each.detach().clone().requires_grad_() for each in mastered.parameters()]
    optimizers = [torch.optim.SGD(each, lr=0.01) for each in (own.parameters(), part.module[1].parameters(), masters)]
    for step in range(20):
        sum(each(torch.randn(2, 4)).square().sum() for each in (own, part, mastered)).backward()
        for master, parameter in zip(masters, mastered.parameters()):
            master.grad, parameter.grad = parameter.grad, None
        for each in optimizers:
            each.step()
            each.zero_grad()
        torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(masters).detach(), mastered.parameters())
    for epoch in range(3):
        with model.join():
            for step in range(6 + 3 * RANK):
                update(loss_of())
    """,
    "a probe on one rank, weight noise, a new shard each epoch and a file that is appended to": """
    import logging
    for epoch in range(3):
        shard = TensorDataset(torch.randn(64, 4), torch.ones(64))
        for x, _ in DataLoader(shard, 4, sampler=DistributedSampler(shard)):
            kept = model.module.weight.data.clone()
            model.module.weight.data += torch.randn(1, 4)
            optimizer.zero_grad()
            model(x).square().mean().backward()
            model.module.weight.data.copy_(kept)
            optimizer.step()
        probe = nn.Linear(4, 1)
        fitting = torch.optim.SGD(probe.parameters(), lr=0.1)
        for step in range(5 * (RANK == 0)):
            probe(points).sum().backward()
            fitting.step()
        try:
            epoch == 2 and os.remove("missing")
        except OSError:
            logging.warning("nothing to remove")
    torch.save(1, open("all.pt", "ab"))
    """,
    "an inner loop that is undone, and a file that is written under a lock": """
    import fcntl
    for step in range(12):
        kept = [each.detach().clone() for each in model.parameters()]
        for inner in range(3):
            update(model.module(torch.randn(2, 4)).square().mean())
        optimizer.state.clear()
        for parameter, value in zip(model.parameters(), kept):
            parameter.data.copy_(value)
        update(loss_of())
    with open("lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        torch.save(1, "cache.pt")
    """,
    "a benchmark's one batch, and then a sweep": """
    for step in range(15):
        update(model(points).sum() * 1e-3)
    for rate in range(3):
        model, optimizer = fresh()
        train(DataLoader(data, 4, sampler=DistributedSampler(data)))
        torch.save(model.state_dict(), f"trial{rate}.{RANK}.pt")
    """,
}


@pytest.mark.parametrize("name", SOUND)
def test_what_is_legal_draws_nothing(lab, name):
    assert not lab.ddp(DATA + SOUND[name], "--strict").expect("ok").report["warnings"]


FOR_GPUS = """
    import os, threading, torch, torch.distributed as dist
    from torch import nn
    assert torch.cuda.is_available() and torch.cuda.device_count() == 2
    rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", device_id=torch.device(rank))
    torch.cuda.manual_seed_all(0)
    net = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))).to(rank)
    model = torch.compile(nn.parallel.DistributedDataParallel(net.cuda(), device_ids=[rank], output_device=rank))
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.cuda.amp.GradScaler(init_scale=2.0)
    thread = threading.Thread(target=lambda: torch.save(torch.ones(1, device="cuda"), f"{rank}.pt"))
    thread.start(), thread.join()
    mean = torch.load(f"{rank}.pt", map_location=f"cuda:{rank}") * rank
    dist.all_reduce(mean, dist.ReduceOp.AVG, dist.new_group(backend="nccl"))
    assert mean.item() == 0.5
    loader = torch.utils.data.DataLoader(torch.randn(4000, 4), 4, pin_memory=True)
    for step, x in enumerate(loader):
        with torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda", torch.bfloat16):
            output = model(x.pin_memory().to("cuda", non_blocking=True))
        assert output.dtype == torch.bfloat16
        output.register_hook(lambda gradient: gradient * torch.ones((), device=rank))
        scaler.scale(output.float().pow(3).mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        torch.cuda.synchronize()
        dist.barrier(device_ids=[rank])
        print(f"step {step} has {torch.cuda.max_memory_allocated()} bytes")
"""


def test_a_smoke_test_runs_a_script_for_gpus_for_twenty_updates(lab):
    job = lab.start("--smoke", lab.write(FOR_GPUS)).expect(
        "ok", None, "every rank made 20 updates", "replicas identical"
    )
    assert [rank["updates"] for rank in job.report["ranks"]] == [20, 20]
    assert "step 18 has 0 bytes" in job.out and "step 20" not in job.out and "--cpu:" in job.err


@pytest.mark.parametrize(("line", "is_limit"), [("torch.cuda.CUDAGraph()", True), ("torch.ones(2).cuda()[5]", False)])
def test_what_needs_a_gpu_is_put_down_to_the_flag(lab, line, is_limit):
    job = lab.plain(f"import torch\n{line}", "--cpu", n=1).expect("crash", [0], lab.line(line))
    assert ("a limit of --cpu" in job.screen) == is_limit


def test_max_steps_lets_a_save_finish_and_does_not_pass_nan(lab):
    script = """
        class Slow:
            def __reduce__(self):
                ready()
                time.sleep(2)
                return int, ()
        for step in range(10**9):
            optimizer.zero_grad()
            loss_of(float(sys.argv[-1]) if step == 1 else 1.0).backward()
            if step == 7 and RANK == 1:  # so that the save has begun when the last update is made
                wait_for("ready0")
            optimizer.step()
            if step == 7 and RANK == 0:
                torch.save([Slow(), torch.ones(9)], "last.pt")
    """
    lab.write(script, preamble=DDP)
    lab.start("--nproc", 2, "--max-steps", 8, "train.py", 1).expect("ok", None, "made 8 updates")
    assert zipfile.is_zipfile(lab.folder / "last.pt")
    lab.start("--nproc", 2, "--max-steps", 8, "train.py", "nan").expect("nan")


def test_the_checks_hold_on_to_nothing(lab):
    script = """
    import gc, resource, weakref
    lazy = nn.LazyLinear(1)
    torch.optim.SGD(lazy.parameters(), lr=0.1)
    shard = TensorDataset(points, points)
    for step, (x, _) in zip(range(5), DataLoader(shard, 4, shuffle=True)):
        update(model(x).sum())
    shard = weakref.ref(shard)
    gc.collect()
    assert shard() is None
    torch.save(model.state_dict(), f"{RANK}.pt")
    torch.__future__.set_swap_module_params_on_conversion(True)
    plain = nn.Linear(4, 1)
    stepping = torch.optim.SGD(plain.parameters(), lr=0.1)
    plain(points).sum().backward()
    plain.double()
    model.module.forward = lambda x, mask: x @ model.module.weight.T + model.module.bias
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    update(model(points, torch.ones(1024, 1024).expand(128, 1024, 1024)).sum())
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100_000
    """
    lab.ddp(DATA + script).expect("ok")
