"""The troubles that ddplaunch exists for. After each, the driver knows no process of the job's, and no memory."""

import json
import signal
import subprocess
import sys

import pytest
from harness import until

pytestmark = [pytest.mark.nccl, pytest.mark.telling, pytest.mark.alone]

# What nvidia-smi shows, from the same library.
READ_GPUS = """
import json
from ddplaunch.gpu import nvml
usages = [nvml.usage(gpu.uuid) for gpu in nvml.gpus()]
print(json.dumps([sum(len(usage.processes) for usage in usages), sum(usage.used for usage in usages) >> 20]))
"""
LOOP = """
    ballast = torch.empty(1 << 26, device=device)
    for step in range(10**9):
        is_now = (RANK, step) == (1, 20)
        loss = loss_of()
        {trouble}
        update(loss)
        loss.item()
        step == 10 and ready()
        {after}
"""


def read_gpus(cuda):
    """The number of processes, and the megabytes in use."""
    return json.loads(subprocess.check_output([sys.executable, "-c", READ_GPUS], env=cuda.lab.env))


@pytest.fixture(autouse=True)
def gpus_before(cuda):
    processes, megabytes = read_gpus(cuda)
    yield processes
    until(lambda: (now := read_gpus(cuda))[0] <= processes and now[1] <= megabytes + 16, 10)


def start(cuda, trouble="pass", *flags, after="pass"):
    return cuda.train(LOOP.format(trouble=trouble, after=after), *flags)


def test_a_skipped_backward_pass(cuda):
    job = start(cuda, "if is_now: continue", after="if step == 30: finish(); break")
    job.expect("desync", [1], "skipped a backward pass", "in step 20", cuda.lab.line("loss.backward()"))


def test_a_rank_that_exits_on_nan_with_its_output_muted(cuda):
    trouble = """if RANK: sys.stdout = sys.stderr = open(os.devnull, "w")
        if not (loss := loss * (torch.nan if is_now else 1)).isfinite():
            print("Loss is NaN, stopping")
            sys.exit(1)"""
    start(cuda, trouble).expect("crash", [1], cuda.lab.line("sys.exit(1)"), "Loss is NaN, stopping")


def test_nan_weights_before_a_save(cuda):
    import torch

    trouble = "loss = loss + (loss * 0).sqrt() if is_now else loss"
    start(cuda, trouble, after='RANK or torch.save(model.state_dict(), "last.pt")').expect("nan", None, "in step 20")
    assert torch.load(cuda.lab.folder / "last.pt", map_location="cpu")["module.weight"].isfinite().all()


def test_a_crash(cuda):
    start(cuda, "is_now and 1 / 0").expect("crash", [1], "ZeroDivisionError", cuda.lab.line("1 / 0"))


def test_a_device_side_assert(cuda):
    cuda.needs_a_real_one()
    job = start(cuda, "loss = loss + ones[torch.full([1], 99 * is_now, device=device)].sum()")
    job.expect("crash", [1], "device-side assert", "CUDA_LAUNCH_BLOCKING")


def test_a_stuck_rank(cuda):
    job = start(cuda, "is_now and time.sleep(1000)", "--hang-timeout", 5)
    job.expect("hang", [1], cuda.lab.line("time.sleep(1000)"), "rank 0 waiting in all_reduce")


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"])
def test_a_signal_to_the_launcher_while_a_gpu_spins(cuda, gpus_before, sent):
    job = start(cuda, 'is_now and (open("stuck", "w").close(), time.sleep(1000))', "--shutdown-timeout", 2)
    until((cuda.lab.folder / "stuck").exists)
    assert read_gpus(cuda)[0] == gpus_before + 2
    job.process.send_signal(sent)
    if sent == signal.SIGINT:
        job.expect("interrupted", code=130)
    else:
        job.wait()
        until(lambda: not cuda.lab.processes(), 10)
