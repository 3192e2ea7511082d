"""--check resume, on one trainer that forgets what its first argument names."""

import pytest
import stand_in
from harness import DDP

from ddplaunch.rehearsal.resume.states import updates_to_follow

TRAINER = """
    import torch, torch.distributed as dist
    import copy, os, sys
    from torch import nn
    from torch.utils.data import DataLoader, DistributedSampler
    forgets = sys.argv[1].split(",")
    dist.init_process_group("nccl")
    torch.cuda.set_device(dist.get_rank())
    assert "ddplaunch" not in sys.modules  # the script's environment need not have it
    torch.manual_seed(0)
    data = torch.randn(96, 4)
    sampler = DistributedSampler(data)
    net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 1)).cuda()
    average, model = copy.deepcopy(net), nn.parallel.DistributedDataParallel(net)
    optimizer, scaler = torch.optim.AdamW(net.parameters(), 0.01), torch.amp.GradScaler(init_scale=4.0)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    parts = dict(net=net, average=average, optimizer=optimizer, scaler=scaler, schedule=schedule)
    first = 0
    if "--resume" in sys.argv and "everything" not in forgets:
        state = torch.load("out/last.pt")
        for name in parts.keys() - forgets:
            parts[name].load_state_dict(state[name])
        first = 0 if "epoch" in forgets else state["epoch"] + 1
    for epoch in range(first, 100):
        sampler.set_epoch(epoch)
        for at, x in enumerate(DataLoader(data, 4, sampler=sampler)):
            scaler.scale(model(x.cuda()).square().mean()).backward()
            if at % 2:
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad(), schedule.step()
                for kept, weight in zip(average.parameters(), net.parameters()):
                    kept.data.lerp_(weight.data, 0.1)
                if (at, dist.get_rank()) == (3, 0) and "order of files" in forgets:
                    torch.save(net.state_dict(), f"weights{epoch}.pt")
        if dist.get_rank() == 0 and "to save" not in forgets:
            os.makedirs("out", exist_ok=True)
            torch.save({name: part.state_dict() for name, part in parts.items()} | {"epoch": epoch}, "out/last.pt")
"""


def check(lab, forgets, *flags):
    return lab.start("--check", "resume", "--restart-args=--resume", *flags, lab.write(TRAINER), forgets)


def found(job, level="warning"):
    return sorted(fact for finding in job.report["findings"] if finding["level"] == level for fact in finding["facts"])


def test_a_sound_resume_holds_and_a_real_checkpoint_is_spared(lab):
    lab.write("three weeks", "out/last.pt")
    job = check(lab, "nothing").expect("ok", None, "weights, other modules, AdamW, the scaler", "into the next epoch")
    assert job.report["checked"] == ["resume_differs"] and found(job, "note") == ["generators_afresh"]
    assert lab.read("out/last.pt") == "three weeks" and not job.out


@pytest.mark.parametrize(
    ("forgets", "facts", "says"),
    [
        ("average,scaler,schedule,epoch", ["data_lost", "rate_lost", "scaler_lost", "weights_lost"], "would be 0.01"),
        ("optimizer", ["optimizer_lost"], "AdamW starts again with no moments, where it was at step 6"),
        ("everything", ["not_resumed"], "it loads nothing"),
    ],
)
def test_what_was_lost_is_named(lab, forgets, facts, says):
    job = check(lab, forgets).expect("finding", None, says, code=66)
    assert found(job) == facts and not job.report["checked"] and not (lab.folder / "out").exists()
    assert forgets == "everything" or lab.line("torch.load") in job.screen


def test_the_first_save_need_not_be_the_one_to_resume_from(lab):
    lab.write(TRAINER.replace('"--resume" in sys.argv', 'os.path.exists("out/last.pt")'))
    assert lab.start("--check", "resume", "train.py", "order of files").expect("ok").report["checked"]


def test_a_loss_may_be_allowed(lab):
    check(lab, "optimizer", "--allow", "resume_differs").expect("ok", None, "what differs is allowed")


def test_a_script_that_never_saves_has_not_held(lab):
    job = check(lab, "to save", "--require", "resume_differs").expect("finding", None, "saved no checkpoint", code=66)
    assert not job.report["checked"]
    assert len(list((lab.folder / "state/ddplaunch/runs").iterdir())) == 1  # the second run was called off


def test_data_without_a_loader_is_compared_by_the_models_inputs(lab):
    script = """
        data = torch.randn(1000, 2, 4)
        if os.path.exists("last.pt"):
            for part, state in zip((model, optimizer), torch.load("last.pt")):
                part.load_state_dict(state)
        for step, x in enumerate(data, 1):
            update(model(x).square().mean())
            if step % 5 == RANK == 0:
                torch.save([model.state_dict(), optimizer.state_dict()], "last.pt")
    """
    lab.ddp(script, "--check", "resume").expect("finding", None, "begins again with the very first batches", code=66)


OFFSET = """
    from torch.utils.data import DataLoader
    data, done = torch.randn(int(sys.argv[1]), 4), 0
    if os.path.exists("last.pt"):
        *states, done = torch.load("last.pt")
        model.load_state_dict(states[0]), optimizer.load_state_dict(states[1])
    skipped = done
    for epoch in range(9):
        for x in DataLoader(data, sampler=range(skipped, len(data))):
            update(model(x).square().mean())
            if (done := done + 1) % 5 == RANK == 0:
                torch.save([model.state_dict(), optimizer.state_dict(), done], "last.pt")
"""


def test_a_fault_that_begins_with_the_next_epoch(lab):
    job = lab.start("--check", "resume", lab.write(OFFSET, preamble=DDP), 30)
    job.expect("finding", None, "differ from the next one on", code=66)


def test_an_epoch_whose_end_is_too_far_is_said_not_to_be_reached(lab):
    job = lab.start("--check", "resume", lab.write(OFFSET, preamble=DDP), 5000)
    job.expect("ok", None, "The next epoch was not reached")


@pytest.mark.fast
def test_runs_are_followed_into_the_next_epoch_where_that_is_cheap():
    assert updates_to_follow(5, 30, seconds_each=9) == 34 and updates_to_follow(5, 500, seconds_each=0.01) == 504
    assert updates_to_follow(5, 500, seconds_each=1) == updates_to_follow(5, None, seconds_each=0) == 8


def test_a_plateau_count_that_is_off_by_one_is_a_note(lab):
    script = """
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        parts = model, optimizer, plateau
        for part, state in zip(parts, torch.load("last.pt") if os.path.exists("last.pt") else []):
            part.load_state_dict(state)
        for step in range(1, 99):
            update(loss_of())
            if step % 5 == 0:
                RANK or torch.save([part.state_dict() for part in parts], "last.pt")
                plateau.step(1 / step)
    """
    assert "plateau_lost" in found(lab.ddp(script, "--check", "resume").expect("ok"), "note")


def test_fsdp2_with_a_distributed_checkpoint_resumes_by_itself(lab):
    script = """
        import torch, os, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo")
        model = fully_shard(torch.nn.Linear(4, 4), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.AdamW(model.parameters())
        def state():
            return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer)))
        if os.path.exists("saved"):
            dcp.load(loaded := state(), checkpoint_id="saved")
            set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
        for step in range(1, 1000):
            model(torch.rand(4, 4) + dist.get_rank()).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
            if step % 5 == 0:
                dcp.save(state(), checkpoint_id="saved")
    """
    lab.start("--check", "resume", lab.write(script)).expect("ok", None, "after update 5: weights, AdamW")
    assert not (lab.folder / "saved").exists()


@pytest.mark.nccl
@pytest.mark.parametrize(("forgets", "facts"), [("nothing", []), ("optimizer", ["optimizer_lost"])])
def test_on_gpus(lab, forgets, facts):
    lab.env |= stand_in.variables(lab.folder / "machine")
    job = check(lab, forgets).expect("finding" if facts else "ok", code=66 if facts else 0)
    assert found(job) == facts and "on the CPU" not in job.err and bool(facts) != bool(job.report["checked"])


def test_without_a_sandbox_it_resumes_from_the_real_file_and_leaves_it(lab):
    job = check(lab, "nothing", "--no-sandbox", "--nproc", 1).expect("ok", None, "what it wrote is real")
    assert job.report["checked"] == ["resume_differs"] and (lab.folder / "out/last.pt").exists()
