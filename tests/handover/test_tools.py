"""The real accelerate and deepspeed commands, with and without us."""

import json

import pytest
from harness import BIN, free_port

pytestmark = pytest.mark.frameworks

HEAD = """
import json, os, sys, torch
RANK = int(os.environ["RANK"])
json.dump({"argv": sys.argv, "env": dict(os.environ)}, open(f"{os.environ['OUT']}{RANK}.json", "w"))
torch.manual_seed(0)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
"""
LOOP = """
for step in range(6):
    loss = model(torch.full((2, 4), 0.1 * RANK + 0.1)).square().mean()
    if RANK == 1 and step == 3 and os.environ["OUT"] == "crash": raise ValueError("planted")
    update(loss)
if RANK == 0: print("WEIGHTS", net.weight.tolist())
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""
ACCELERATE = """
from accelerate import Accelerator
accelerator = Accelerator(cpu=True)
model, optimizer = accelerator.prepare(net, optimizer)
def update(loss):
    accelerator.backward(loss); optimizer.step(); optimizer.zero_grad()
"""
DEEPSPEED = """
import deepspeed
deepspeed.init_distributed("gloo")
model = torch.nn.parallel.DistributedDataParallel(net)
def update(loss):
    loss.backward(); optimizer.step(); optimizer.zero_grad()
"""
ON_CPU = {"DS_ACCELERATOR": "cpu", "TORCH_COMPILE_DISABLE": "1"}


def accelerate_words():
    return ["accelerate", "launch", "--multi_gpu", "--num_processes", 2, "--main_process_port", free_port()]


def deepspeed_words():
    return [
        "deepspeed",
        "--hostfile",
        "hosts",
        "--no_ssh_check",
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        free_port(),
    ]


@pytest.mark.parametrize(
    ("launcher", "setup"),
    [(accelerate_words, ACCELERATE), (deepspeed_words, DEEPSPEED)],
    ids=["accelerate", "deepspeed"],
)
def test_a_job_is_the_same_and_a_crash_gets_its_line(lab, launcher, setup):
    lab.write("localhost slots=2\n", "hosts")
    tool, *words = [*launcher(), lab.write(HEAD + setup + LOOP), "--lr", "3"]
    alone = lab.run(*words, launcher=[BIN / tool], env=ON_CPU | {"OUT": "alone"})
    taken = lab.start(tool, *words, env=ON_CPU | {"OUT": "taken"}).expect("ok")
    (weights,) = [line for line in alone.out.splitlines() if line.startswith("WEIGHTS")]
    assert weights in taken.out
    theirs, ours = (json.loads(lab.read(f"{name}1.json")) for name in ("alone", "taken"))
    for state in (theirs, ours):
        for name in ("OUT", "DDPLAUNCH_REPORT", "TORCHELASTIC_ERROR_FILE", "_DDPLAUNCH_JOB"):
            state["env"].pop(name, None)
    assert ours == theirs
    lab.start(tool, *words, env=ON_CPU | {"OUT": "crash"}).expect("crash", [1], "planted", lab.line("planted"), code=1)


def test_two_nodes_under_accelerate(lab):
    words = [*accelerate_words(), "--num_machines", 2, "--main_process_ip", "127.0.0.1", "--machine_rank"]
    script = lab.write(HEAD + ACCELERATE + LOOP)
    for job in [lab.start(*words, node, script, env={"OUT": "crash"}) for node in range(2)]:
        job.expect("crash", [1], code=1)
    assert not lab.processes()


def test_deepspeed_across_nodes_is_told_what_to_run(lab):
    lab.write("localhost slots=1\n127.0.0.1 slots=1\n", "hosts")
    job = lab.start("--strict", *deepspeed_words(), lab.write(""), env=ON_CPU)
    job.expect("finding", [], "over ssh", "ddplaunch deepspeed --no_ssh --node_rank", code=66)


def test_deepspeed_on_two_nodes_without_ssh(lab):
    lab.write("localhost slots=1\n127.0.0.1 slots=1\n", "hosts")
    words, script = [*deepspeed_words(), "--no_ssh", "--node_rank"], lab.write(HEAD + DEEPSPEED + LOOP)
    for job in [lab.start(*words, node, script, env=ON_CPU | {"OUT": "taken"}) for node in range(2)]:
        job.expect("ok")
