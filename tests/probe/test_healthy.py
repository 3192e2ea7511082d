"""Jobs that look alarming and are fine. They end as under torchrun, with the same bits."""

import sys
import threading
import weakref

import pytest
from harness import DDP, TORCHRUN, free_port

from ddplaunch.probe import stacks

ALARMING = """
    import contextlib, copy, hashlib
    from torch.utils.checkpoint import checkpoint

    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    placeholder = nn.Parameter(torch.full([2], torch.nan))
    mask = nn.Parameter(torch.tensor([0.0, -torch.inf]))
    optimizer.add_param_group({"params": [placeholder, mask]})
    for step in range(40):  # overflows, and a NaN loss, that the scaler drops
        optimizer.zero_grad()
        scaler.scale(loss_of(torch.nan if (RANK, step) == (1, 30) else 100)).backward()
        scaler.step(optimizer)
        scaler.update()
    update(loss_of() + torch.inf)
    good = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    update(loss_of(torch.nan))  # noticed, and rolled back
    model.load_state_dict(good[0]), optimizer.load_state_dict(good[1])
    for step in range(8):
        with model.no_sync() if step % 4 < 3 else contextlib.nullcontext():
            loss_of().backward()
    for step in range(150):  # an evaluation that forgot no_grad
        loss_of()
    update(checkpoint(lambda x: x.sin(), loss_of(), use_reentrant=True))
    with model.join():
        for step in range(2 + 5 * RANK):
            update(loss_of())
    torch.save(model.state_dict(), f"saved{RANK}")
    torch.save(model.state_dict(), f"saved{RANK}")
    RANK or print(torch.rand(1).item(), hashlib.sha256(repr([p.tolist() for p in model.parameters()]).encode()).hexdigest())
    dist.barrier()
    dist.destroy_process_group()
"""

COMPILED = """
    from torch._dynamo.utils import counters
    compiled = torch.compile(model, backend="aot_eager")
    step = torch.compile(optimizer.step, backend="eager")
    @torch.compile(backend="eager")
    def whole_step(batch):
        loss = model(batch).square().mean()
        loss.backward()
        dist.all_reduce(batch)
        dist.broadcast(batch, 0)
        optimizer.step()
    for _ in range(4):
        optimizer.zero_grad()
        compiled(torch.randn(2, 4)).square().mean().backward()
        step()
        whole_step(torch.randn(2, 4))
    open("frames", "a").write(f"{counters['frames']['total']} {len(counters['graph_break'])}\\n")
    print(dict(counters["stats"]), model.module.weight.tolist())
"""

FSDP = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    for part in (*model, model):
        fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(RANK)
    for step in range(8):
        fault = os.environ.get("FAULT") if (RANK, step) == (1, 3) else None
        time.sleep(1000 if fault == "stuck" else 0)
        update(loss_of(torch.nan if fault == "nan" else 1))
    weights = [parameter.full_tensor().tolist() for parameter in model.parameters()]
    print(weights) if RANK == 0 else None
    dist.barrier()
    dist.destroy_process_group()
"""


def has_fsdp2():
    import torch.distributed.fsdp

    return hasattr(torch.distributed.fsdp, "fully_shard")


@pytest.mark.parametrize(
    ("code", "ranks"),
    [(ALARMING, 2), (COMPILED, 1), (FSDP, 2)],
    ids=["alarming", "compiled", "fsdp2"],
)
@pytest.mark.real_start
def test_results_are_those_under_torchrun(lab, code, ranks):
    if code is FSDP and not has_fsdp2():
        pytest.skip("this torch has no FSDP2")
    lab.write(code, preamble=DDP)
    ours = lab.start("--nproc-per-node", ranks, "train.py").expect("ok")
    theirs = lab.run("--nproc-per-node", ranks, "--master-port", free_port(), "train.py", launcher=[TORCHRUN])
    assert ours.out and ours.out == theirs.out and "warning: " not in ours.err
    if code is COMPILED:  # one fewer: dynamo looks at the empty method that we replace, and not at ours
        our_frames, our_breaks, their_frames, their_breaks = map(int, lab.read("frames").split())
        assert our_frames <= their_frames and our_breaks <= their_breaks


@pytest.mark.parametrize(
    ("fault", "flags", "kind"),
    [
        ("nan", [], "nan"),
        ("stuck", ["--hang-timeout", 4], "hang"),
        ("nan", ["--on-nan", "skip"], "ok"),
    ],
)
def test_faults_under_fsdp2(lab, fault, flags, kind):
    if not has_fsdp2():
        pytest.skip("this torch has no FSDP2")
    job = lab.ddp(FSDP, *flags, env={"FAULT": fault})
    job.expect(kind, *([[], "Dropped 1 step"] if kind == "ok" else [[1], "train.py:"]))
    assert kind == "nan" or "nan" not in job.out


def test_scripts_that_get_over_nan_by_themselves(lab):
    job = lab.ddp("""
        import copy, shutil, tempfile
        good = copy.deepcopy(model.state_dict())
        def start_again():
            global optimizer
            model.load_state_dict(good)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for step in range(3):
                update(loss_of())
                torch.save(model.state_dict(), f"last{RANK}")
        start_again()
        # A range test, which sees that it has diverged only after the step.
        update((loss_of() * 0).sqrt())
        torch.save(model.state_dict(), f"routine{RANK}")
        update(loss_of())
        start_again()
        # A dump of the bad batch, and a roll-back.
        update(loss_of(torch.nan))
        torch.save("the batch", f"dump{RANK}")
        start_again()
        # A sweep, whose diverged trial is kept.
        update(loss_of(torch.nan))
        shutil.rmtree(os.path.dirname(shutil.copy(f"last{RANK}", tempfile.mkdtemp(dir="."))))
        abandoned, model = (model, optimizer), DDP(nn.Linear(4, 1))
        start_again()
        dist.barrier()
    """)
    (warning,) = job.expect("ok").report["warnings"]
    assert "the script has since dropped or restored them" in warning


def test_a_profile_with_stacks_is_whole(lab):
    lab.write("def helper(): pass", "late.py")
    job = lab.ddp(
        """
        with torch.profiler.profile(with_stack=True) as profile:
            import late
            for step in range(5):
                update(loss_of())
                time.sleep(0.15)
        import json
        profile.export_chrome_trace("trace.json")
        names = {event["name"] for event in json.load(open("trace.json"))["traceEvents"]}
        assert any("late.py" in name and "<module>" in name for name in names)
    """,
        n=1,
    )
    job.expect("ok")


def test_long_waits_that_will_end_are_no_deadlock(lab):
    job = lab.ddp(
        """
        pair, outer, third = dist.new_group([0, 1]), dist.new_group([0, 2]), dist.new_group([0, 1])
        # Ranks 0 and 1 each have something pending that the other has not entered, while rank 2 is slow.
        if RANK == 0:
            early = dist.all_reduce(torch.ones(1), group=pair, async_op=True)
            dist.barrier(outer)
            dist.barrier(third)
            early.wait()
        elif RANK == 1:
            dist.barrier(third)
            dist.all_reduce(torch.ones(1), group=pair)
        else:
            time.sleep(6)
            dist.barrier(outer)
        # A pipeline whose first stage is slow; and then ranks finish at different times.
        time.sleep(5) if RANK == 0 else dist.recv(torch.ones(1), RANK - 1)
        RANK == 2 or dist.send(torch.ones(1), RANK + 1)
        dist.barrier()
        time.sleep(3 * (RANK == 1))
    """,
        n=3,
    )
    assert "warning" not in job.expect("ok").err


def test_a_script_with_its_own_port_and_a_second_group(lab):
    job = lab.ddp(f"""
        dist.barrier()
        dist.destroy_process_group()
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="{free_port()}")
        dist.init_process_group("gloo")
        time.sleep(4 * RANK)
        dist.barrier()
    """)
    job.expect("ok")


def test_a_fault_in_the_probe_is_not_the_jobs(lab):
    job = lab.ddp(
        """
        probe = sys.modules["_ddplaunch.rank.bootstrap"].probe.parts.probe
        for step, _ in enumerate(torch.utils.data.DataLoader(range(120))):
            if step == 100:
                probe.step._ring = probe.step._models = probe.loaders._ring = None
            update(loss_of())
    """,
        n=1,
    )
    assert job.wait().code == 0 and "Step.backward_begins" in job.err and "Loaders.batch_drawn" in job.err


def test_looking_at_a_stack_keeps_no_variable_alive():
    class Activations:
        pass

    def step():
        activations = Activations()
        held.append(weakref.ref(activations))
        entered.set()
        seen.wait()

    held, entered, seen = [], threading.Event(), threading.Event()
    thread = threading.Thread(target=step)
    thread.start()
    entered.wait()
    stack = stacks.of_threads(thread.ident)[thread.ident]
    seen.set()
    thread.join()
    assert "step" in [position.code.co_name for position in stack] and held[0]() is None


def test_a_model_that_outlives_its_group_does_not_deadlock_torch(lab):
    job = lab.ddp(
        f"""
        del model
        dist.destroy_process_group()
        def main(round):
            dist.init_process_group("gloo", init_method="file://{lab.folder}/store" + str(round), rank=RANK, world_size=2)
            model = DDP(nn.Linear(2, 2))
            model(torch.ones(2)).sum().backward()
            dist.barrier()
            dist.destroy_process_group()
        for round in range(15):
            main(round)
    """,
        "--hang-timeout",
        20,
    )
    job.expect("ok")


def test_a_fault_in_the_judge_is_not_the_jobs(lab):
    broken = "from ddplaunch.core import verdicts; verdicts.judge = None; from ddplaunch.cli.main import main; main()"
    job = lab.plain("time.sleep(1); print('done')", launcher=[sys.executable, "-c", broken]).expect("ok")
    assert job.out == "done\n" * 2 and "fault in judging" in job.err
