import pytest
from harness import ROOT

pytestmark = pytest.mark.nccl


def test_replicas_that_differ_are_found_from_late_values(cuda):
    script = """
        torch.manual_seed(0)
        other = DDP(nn.Linear(4, 1).to(device))
        optimizer.add_param_group({"params": list(other.parameters())})
        for step in range(10**9):
            keep_gpu_busy(0.01)
            update(model(torch.randn(2, 4).to(device)).square().mean() + other.module(batch).square().mean())
    """
    job = cuda.train(script, "--max-steps", 20).expect("ok", None, "trained different models", "goes past DDP")
    assert [finding["kind"] for finding in job.report["findings"]] == ["replicas_differ"]


def test_a_group_made_by_its_members_only(cuda):
    script = """
        pair = dist.new_group([1, 2]) if RANK else None
        dist.all_reduce(ones, group=dist.new_group([0, 1, 2]))
        ones.sum().item()
    """
    job = cuda.train(script, "--hang-timeout", 8, n=3).wait()
    job.expect(job.verdict["kind"], [0], "left out new_group")


def test_every_check_runs_on_the_gpus(cuda):
    cuda.needs(2)
    job = cuda.lab.start("--check", "all", "--restart-args=--resume", ROOT / "examples/resumes_badly.py")
    rows = job.expect("finding", code=66).report["rehearsal"]["rows"]
    assert [row["state"] for row in rows] == ["ok", "differs", "ok"] and "on the CPU" not in job.err


def test_a_resume_is_checked_on_one_gpu_and_leaves_the_folder_as_it_was(cuda):
    cuda.lab.write("an earlier run's", "project/notes.txt")
    flags = ["--nproc", 1, "--check", "resume", "--restart-args=--resume"]
    job = cuda.lab.start(*flags, ROOT / "examples/resumes_badly.py", cwd=cuda.lab.folder / "project")
    assert "on the CPU" not in job.expect("finding", None, "AdamW starts again", code=66).err
    assert [path.name for path in (cuda.lab.folder / "project").iterdir()] == ["notes.txt"]
