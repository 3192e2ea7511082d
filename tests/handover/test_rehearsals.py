"""`--smoke` and `--check` in front of a command."""

from harness import DDP

TRAINS = """
assert open("config").read() == "made by the tool" and os.environ["OWN"] == "1"
for step in range(40):
    update(loss_of())
"""
TOOL = """
import os, subprocess, torch
print("TOOL sees", torch.cuda.device_count())
open("config", "w").write("made by the tool")
os.rename("template", "made.py")
try:
    subprocess.run("torchrun --nproc-per-node gpu --log-dir logs made.py".split(), env=os.environ | {"OWN": "1"})
finally:
    os.remove("config")
"""


def project(lab):
    return {path: path.is_file() and path.read_bytes() for path in (lab.folder / "project").rglob("*")}


def test_the_tool_runs_once_and_every_run_finds_what_it_has_made(lab):
    lab.write(TRAINS, "project/source", DDP)
    lab.write(TOOL, "project/tool.py")
    lab.write(
        "nvidia-smi -L | wc -l; mkdir work; cp source work/template; cd work; python ../tool.py", "project/run.sh"
    )
    before = project(lab)
    job = lab.start(
        "--smoke", "--check", "scaling", "run.sh", cwd=lab.folder / "project", env={"PYTHONUNBUFFERED": "1"}
    )
    job.wait()
    assert job.out == "2\nTOOL sees 2\n" and job.code == 0, job.err
    rows = job.report["rehearsal"]["rows"]
    assert "20 updates on 2 ranks" in rows[0]["text"] and rows[1]["state"] != "failed", job.err
    assert "first job" in job.screen and project(lab) == before and not lab.processes()


def test_the_command_itself_changes_no_file(lab):
    lab.write("real", "outside")
    lab.write("echo ruined > ../outside", "project/run.sh")
    lab.start("--smoke", "run.sh", cwd=lab.folder / "project").expect("stopped", [], "outside", code=73)
    assert lab.read("outside") == "real"


def test_training_that_was_not_handed_over_fails_at_once(lab):
    lab.write("import torch\nwhile True: torch.ones(1, device='cuda', requires_grad=True).backward()")
    lab.start("--smoke", "python", "train.py").expect("finding", [], "ddplaunch --nproc 1 train.py", code=66)
