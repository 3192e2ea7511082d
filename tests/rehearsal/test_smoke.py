"""--smoke: the whole cycle, what is our own doing, and that no file is harmed."""

import re
import signal
import sys
from pathlib import Path

import pytest
from confined import has_overlay
from harness import DDPLAUNCH, until

needs_overlay = pytest.mark.skipif(not has_overlay(), reason="this container allows no overlay")
HEAD = """\
import torch, torch._dynamo, torch.distributed as dist
import os, shutil, sys, tempfile, time
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
dist.init_process_group("nccl")
RANK = dist.get_rank()
torch.manual_seed(0)
data = torch.randn(400, 4)
sampler = DistributedSampler(data)
loader, validation = DataLoader(data, 4, sampler=sampler), DataLoader(data, 4)
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def update(x):
    optimizer.zero_grad()
    model(x.cuda()).square().mean().backward()
    optimizer.step()
def epochs():
    for epoch in range(100):
        sampler.set_epoch(epoch)
        model.train()
        for x in loader:
            update(x)
        model.eval()
        yield epoch
"""


def smoke(lab, code, *flags, head=HEAD, **options):
    return lab.start("--smoke", "--start", "warm", *flags, lab.write(code, preamble=head), **options)


@needs_overlay
def test_twenty_updates_cover_epochs_evaluations_and_saves_and_spare_real_files(lab):
    for name in ("last.pt", "old/step-1/shard.pt", "log.txt"):
        lab.write("three weeks", name)
    (lab.folder / "best.pt").symlink_to("last.pt")
    before = (lab.folder / "last.pt").stat()
    script = """
        for epoch in epochs():
            with torch.no_grad():
                seen = sum(len(model(x)) for x in validation)
            assert len(loader) == 50 and 0 < seen < 400
            if RANK == 0:
                os.rename("old" if epoch == 0 else f"old{epoch - 1}", f"old{epoch}")
                os.replace(tempfile.mkstemp()[1], "status")
                torch.save(model.state_dict(), "best.pt")
                torch.save(model.state_dict(), "new.pt")
                os.replace("new.pt", f"epoch{epoch}.pt")
                open("log.txt", "a").write("more")
    """
    smoke(lab, script).expect("ok", None, "every rank made 20 updates", "Ran: 4 short epochs, 3 evaluations, 3 saves.")
    assert [lab.read(name) for name in ("last.pt", "best.pt", "old/step-1/shard.pt", "log.txt")] == ["three weeks"] * 4
    after = (lab.folder / "last.pt").stat()
    assert (after.st_ino, after.st_mtime_ns, after.st_nlink) == (before.st_ino, before.st_mtime_ns, 1)
    assert not list(lab.folder.glob("epoch*"))


def on(kernel):
    return {"launcher": (sys.executable, Path(__file__).with_name("confined.py"), kernel, DDPLAUNCH)}


WAITS = "import time\nopen('toy.pt', 'w').write('toy')\nprint('ready')\ntime.sleep(1000)"


@pytest.mark.parametrize(
    ("writer", "who"),
    [
        ("torch.save(model.state_dict(), 'last.pt')", "the script was about to overwrite"),
        ("os.system('rm last.pt')", "`rm`, which the script ran, was about to remove"),
    ],
)
def test_without_an_overlay_it_is_stopped_before_it_changes_a_real_file(lab, writer, who):
    lab.write("three weeks", "last.pt")
    script = f"""
        for epoch in epochs():
            os.makedirs("new", exist_ok=True)
            torch.save(model.state_dict(), f"new/{{RANK}}.pt")
            if RANK == 1:
                {writer}
    """
    job = smoke(lab, script, **on("user+no_namespaces"))
    job.expect("stopped", [1], f"{who} last.pt", lab.line("last.pt"), "an empty output folder", code=73)
    assert lab.read("last.pt") == "three weeks" and not (lab.folder / "new").exists()


def test_after_a_kill_the_next_run_names_what_was_made(lab):
    job = smoke(lab, WAITS, "--nproc", 1, head="", **on("no_namespaces"))
    until(lambda: "ready" in job.out)
    lab.kill_all()
    (made,) = lab.folder.glob("state/ddplaunch/runs/*/made.jsonl")
    own_folder = Path(made.read_text().split('"')[1])
    later = lab.plain("print('ready'); wait_for('go')", n=1)
    until(lambda: "was killed" in later.err)
    lab.touch("go")
    assert "toy.pt" in later.expect("ok").err and lab.read("toy.pt") == "toy" and not own_folder.exists()


def test_ctrl_c_interrupts_a_check_whose_one_record_is_running_meanwhile(lab):
    job = lab.start("--check", "all", "--nproc", 1, lab.write(WAITS), **on("no_namespaces"))
    until(lambda: "ready" in "".join(log.read_text() for log in lab.folder.glob("state/**/rank0.log")))
    assert "running" in lab.run("ps", "--json").out
    job.process.send_signal(signal.SIGINT)
    job.expect("interrupted", code=130)
    assert [row["state"] for row in job.report["rehearsal"]["rows"]] == ["interrupted", "not run", "not run"]
    assert not (lab.folder / "toy.pt").exists()


def test_with_neither_means_it_is_refused_and_no_sandbox_says_so(lab):
    kernel, script = on("no_namespaces+no_listener"), "list(epochs())\ntorch.save(1, 'toy.pt')"
    job = smoke(lab, script, **kernel).wait()
    assert job.code == 2 and "--no-sandbox" in job.err and not list(lab.folder.glob("state/*/runs/*"))
    script = "for _ in epochs():\n    torch.save(model.state_dict(), f'toy{RANK}.pt')"
    smoke(lab, script, "--no-sandbox", **kernel).expect("ok", None, "what it wrote is real")
    assert (lab.folder / "toy0.pt").exists()


def test_a_check_fetches_its_data_once_and_is_one_record(lab):
    script = """
        if RANK == 0 and not os.path.exists("data/set"):
            print("fetching")
            os.makedirs("data")
            open("data/set", "w").write("rows")
            time.sleep(0.1)
        dist.barrier()
        first = 0
        if os.path.exists("out/last.pt"):
            state = torch.load("out/last.pt")
            model.load_state_dict(state["model"])
            first = state["epoch"] + 1
        loader = DataLoader(data[:40], 4, sampler=(sampler := DistributedSampler(data[:40])))
        for epoch in range(first, 100):
            sampler.set_epoch(epoch)
            for x in loader:
                update(x)
            if RANK == 0:
                os.makedirs("out", exist_ok=True)
                torch.save({"model": model.state_dict(), "epoch": epoch}, "out/last.pt")
    """
    words = "--smoke", "--check", "resume", "--start", "warm", lab.write(script, preamble=HEAD)
    assert "resume_differs" in lab.start(*words, **on("no_namespaces")).expect("ok").report["checked"]
    (record,) = lab.folder.glob("state/ddplaunch/runs/*")
    logs = [log.read_text() for log in sorted(record.glob("attempt_*/rank0.log"))]
    assert ["fetching" in log for log in logs] == [True, False, False]
    assert not any((lab.folder / name).exists() for name in ("data", "out"))


def test_a_script_whose_every_step_fails_does_not_pass(lab):
    script = """
        while True:
            try:
                update(data[:4, :3])
            except RuntimeError:
                pass
    """
    smoke(lab, script).expect("finding", [], "made no update", "0 backward passes", "shapes cannot be multiplied")


def test_a_slow_run_shows_its_progress(lab):
    job = smoke(lab, "for x in loader:\n    update(x)\n    time.sleep(0.3)", "--max-steps", 10000, "--nproc", 1)
    until(lambda: re.search(r"update \d+ of 10000", job.err))
    job.process.send_signal(signal.SIGINT)
    job.expect("interrupted")


def test_a_crash_in_evaluation_is_found_and_annotated(lab):
    script = """
        for epoch in epochs():
            raise ValueError("50%\\n::error::forged ``` <b>")  # evaluates
    """
    github = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(lab.folder / "summary")}
    job = smoke(lab, script, env=github).expect("crash", None, lab.line("# evaluates"), code=1)
    place = lab.line("# evaluates").replace(":", ",line=")
    assert re.findall(r"^::error (\S+),title", job.err, re.MULTILINE) == [f"file={place}"]
    assert re.search(r"^::stop-commands::(\w+)\n.*::error::forged.*\n::\1::\n\Z", job.err, re.MULTILINE | re.DOTALL)
    assert lab.read("summary").startswith("\n````text\nddplaunch: crash") and lab.read("summary").endswith("\n````\n")


def test_a_crash_that_short_epochs_cause_is_ours(lab):
    script = """
        for epoch in epochs():
            with torch.no_grad():
                assert sum(len(model(x)) for x in validation) == 400
    """
    job = smoke(lab, script).expect("ok", None, "That was our doing")
    assert job.report["rehearsal"]["evaluations"] and not job.report["rehearsal"]["has_cut"]


def test_a_cache_from_a_short_pass_is_never_left(lab):
    script = """
        if not os.path.exists(f"cache{RANK}.pt"):
            with torch.no_grad():
                torch.save(torch.cat(list(validation)), f"cache{RANK}.pt")
        list(epochs())
    """
    smoke(lab, script).expect("ok", None, "Never reached: an evaluation or a save")
    assert not list(lab.folder.glob("cache*"))


def test_a_missing_set_epoch_is_found_in_batches_of_one(lab):
    script = """
        loader, sampler.set_epoch = DataLoader(data, 1, sampler=sampler), lambda epoch: None
        list(epochs())
    """
    job = smoke(lab, script).expect("finding", code=66)
    assert [finding["kind"] for finding in job.report["findings"]] == ["never_reshuffled"]


def test_a_loader_with_one_endless_iterator_has_epochs_too(lab):
    script = """
        class Again:
            def __init__(self, batches):
                self.batches = batches
            def __iter__(self):
                while True:
                    yield from self.batches
        class Endless(DataLoader):
            def __init__(self):
                super().__init__(data, 4, sampler=sampler)
                object.__setattr__(self, "batch_sampler", Again(self.batch_sampler))
                self.iterator = super().__iter__()
            def __len__(self):
                return 50
            def __iter__(self):
                return (next(self.iterator) for _ in range(50))
        loader = Endless()
        list(epochs())
    """
    smoke(lab, script).expect("ok", None, "Ran: 4 short epochs. Never reached: an evaluation or a save.")


@pytest.mark.parametrize(
    ("flags", "loop"),
    [
        (["--max-steps", 20], "list(epochs())"),
        ([], "batches = iter(loader)\nwhile True:\n    update(next(batches))"),
    ],
)
def test_what_counts_steps_is_not_shortened(lab, flags, loop):
    report = smoke(lab, loop, *flags).expect("ok", None, "20 updates").report
    assert (report["rehearsal"]["epochs"], report["rehearsal"]["has_cut"]) == (1, False)


def test_a_script_that_spawns_sees_two_gpus_and_its_workers_are_compared(lab):
    script = """
        import torch, torch._dynamo, torch.distributed as dist
        def work(rank, ranks):
            dist.init_process_group("nccl", rank=rank, world_size=ranks)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda(rank))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1 / (rank + 1))
            torch.manual_seed(rank)
            assert torch.get_num_threads() == 1
            while True:
                model(torch.randn(4, 4)).square().mean().backward()
                optimizer.step()
        if __name__ == "__main__":
            gpus = torch.cuda.device_count()
            torch.multiprocessing.start_processes(work, (gpus,), gpus, start_method="fork")
    """
    job = smoke(lab, script, head="").expect("finding", code=66)
    assert [(finding["kind"], finding["ranks"]) for finding in job.report["findings"]] == [("replicas_differ", [0, 1])]


def test_what_the_cpu_lacks_is_computed_as_on_a_gpu_and_its_branch_is_named(lab):
    script = """
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention
        from torch.nn.functional import scaled_dot_product_attention as attention
        whole = torch.randn(8, 3, 5, requires_grad=True)
        plain, synced = nn.BatchNorm1d(3), nn.SyncBatchNorm(3).cuda()
        expected, got = plain(whole), synced(whole.chunk(2)[RANK])
        torch.testing.assert_close(got, expected.chunk(2)[RANK])
        torch.testing.assert_close(synced.running_var, plain.running_var)
        gradients = [torch.autograd.grad(each.pow(3).sum(), whole)[0].chunk(2)[RANK] for each in (got, expected)]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)

        q, bias = torch.randn(2, 2, 16, 8), torch.randn(2, 16, 16, requires_grad=True)
        causal = create_block_mask(lambda b, h, i, j: i >= j, None, None, 16, 16, device="cpu")
        got = flex_attention(q, q, q, lambda score, b, h, i, j: score + bias[h, i, j], causal)
        expected = attention(q, q, q, bias + torch.full((16, 16), -torch.inf).triu(1))
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), bias) for each in (got, expected)))

        with torch.autocast("cuda", torch.float16):
            assert model(data).dtype == torch.float16
        total = torch.tensor([RANK + 1.0])
        dist.all_reduce(total, dist._make_nccl_premul_sum(0.5))
        assert total == 1.5
        if total.device.type == "cuda":
            pass
        assert len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")) == torch.cuda.device_count() == 2
        list(epochs())
    """
    smoke(lab, script).expect("ok", None, f"branch for GPUs was not run at {lab.line('device.type')}", "its kernel")


def test_an_ordinary_run_loads_nothing_of_a_rehearsal(lab):
    job = lab.ddp("update(loss_of())\nprint(*sys.modules)", "--max-restarts", 1, n=1).expect("ok")
    ours = [name for name in job.out.split() if "ddplaunch." in name]
    assert any(name.endswith("restarts.watch") for name in ours)
    assert not [name for name in ours if re.search("rehears|scaling|in_rank|fingerprints|sandbox", name)]


def test_a_read_only_folder_that_it_has_made_is_removed(lab):
    script = """
        os.makedirs("out/copy")
        open("out/copy/data", "w").close()
        os.chmod("out/copy", 0o555)
        update(data)
    """
    job = smoke(lab, script, "--nproc", 1, **on("user+no_namespaces")).expect("ok")
    assert job.report["rehearsal"]["left"] == [] and not (lab.folder / "out").exists()


def test_a_rerun_has_a_limit_after_which_the_first_failure_is_reported(lab):
    impatient = """
        import runpy
        from ddplaunch.rehearsal import runs
        runs._LEAST_BOUND, runs._BOUND_IN_RUNS = 0, 1
        runpy.run_module("ddplaunch", run_name="__main__")
    """
    script = """
        for at, x in enumerate(loader):
            update(x)
            if at == 10:  # only in a whole epoch
                time.sleep(1000)
        typo
    """
    job = smoke(lab, script, "--nproc", 1, launcher=(sys.executable, lab.write(impatient, "impatient.py")))
    job.expect("crash", [0], "NameError", "One with whole epochs had not got as far")
