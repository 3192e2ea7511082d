"""Faults of the machine, and of a script's use of it."""

import json
import mmap
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from harness import LIMIT, free_port, has_nccl2, needs_nccl2, until

from ddplaunch.diagnose.errors import KNOWN_ERRORS
from ddplaunch.render.advice import FOR_WARNINGS

pytestmark = pytest.mark.nccl

TRAINS = """
    for step in range(5):
        update(loss_of())
    finish()
"""
BROKEN_P2P = {"STAND_IN_FAULT": "p2p", "CUDA_VISIBLE_DEVICES": "0,1"}


@pytest.mark.stand_in
@pytest.mark.parametrize("fault", ["p2p", "bootstrap", "connect"])
def test_a_first_collective_that_never_ends_is_the_transports_fault(cuda, fault):
    job = cuda.train(TRAINS, "--hang-timeout", 4, n=3, env={"STAND_IN_FAULT": fault})
    job.expect("hang", [0, 1, 2], "the first collective has not finished", "--nccl-p2p-off", "--nccl-ifname")
    # nccl2 makes its communicator in init_process_group, and the older backend in the first collective.
    assert cuda.lab.line("init_process_group" if has_nccl2 and fault == "bootstrap" else "DDP(nn.Linear") in job.screen


@pytest.mark.stand_in
@pytest.mark.parametrize("lingers", [True, False])
def test_with_broken_p2p_a_plain_run_ends_with_the_hint(cuda, lingers):
    """Between the abort of its collective and its death, a rank looks like one that never entered it."""
    code = f"""
        import datetime
        if lingers := {lingers} and RANK == 1:
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"  # the watchdog aborts only the collective
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=6))  # and not ten minutes
        try:
            DDP(nn.Linear(4, 1).to(device))
        finally:
            if lingers:
                time.sleep(2)
                os.abort()
    """
    job = cuda.bare(code, env=BROKEN_P2P | {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"})
    job.expect("hang", [0, 1], "the transport is at fault", "--nccl-p2p-off")


@pytest.mark.stand_in
@pytest.mark.parametrize("flags", [["--nccl-p2p-off"], ["--nccl-p2p", "auto"]], ids=["off", "auto"])
def test_with_broken_p2p_the_flags_make_it_train(cuda, flags):
    job = cuda.train(TRAINS, *flags, env=BROKEN_P2P)
    job.process.wait(4 * LIMIT)  # `auto` runs three jobs of its own first, and two of them hang
    job.expect("ok")
    assert ("with P2P on, all-reduce small hangs" in job.err) == ("auto" in flags)


@pytest.mark.stand_in
def test_with_broken_p2p_the_doctor_names_it(cuda):
    job = cuda.lab.run("doctor", "--json", "--timeout", 5, env=BROKEN_P2P)
    found = json.loads(job.out)
    assert job.code == 1 and [trial["problem"] for trial in found["trials"]] == ["all-reduce small hangs", ""]
    assert (found["backend"], found["command"]) == ("nccl", "ddplaunch --nproc 2 --nccl-p2p-off train.py")


def test_the_doctor_on_a_healthy_machine(cuda):
    job = cuda.lab.run("doctor", "--gpus", "0,1" if cuda.gpus > 1 else "0")
    print(job.out)
    assert job.code == 0 and re.search(r"nccl, P2P on +ok +all-reduce [\d.]+ GB/s", job.out), job.out + job.err


@pytest.mark.stand_in
def test_the_doctor_across_two_nodes(cuda):
    flags = ["doctor", "--nnodes", 2, "--master-port", free_port(), "--nccl-ifname", "lo"]
    jobs = [cuda.lab.start(*flags, "--node-rank", node, "--gpus", node) for node in range(2)]
    for job in jobs:
        assert job.wait().code == 0 and re.search(r"all-reduce +ok +nccl: [\d.]+ GB/s", job.out), job.out + job.err


def test_contexts_on_gpu_0_draw_a_warning(cuda):
    cuda.needs(3)
    code = """
        torch.ones(1, device="cuda"), torch.ones(1, device=device)
        ready(); wait_for("go")
    """
    job = cuda.bare(code, n=3)
    until(lambda: "--set-device" in job.err)
    cuda.lab.touch("go")
    (warning,) = job.expect("ok").report["warnings"]
    assert re.search(r"(ranks 1-2|rank [12]) also took .* on GPU 0", warning)


@needs_nccl2
def test_a_tensor_on_another_gpu_than_the_one_that_torch_has_picked(cuda):
    cuda.needs(2)
    job = cuda.bare('dist.init_process_group("nccl")\ndist.all_reduce(torch.ones(1).cuda())')
    job.expect("crash", [1], "works on one GPU", "--set-device")


def test_the_messages_that_hints_look_for_are_those_of_torch_and_nccl():
    torch = Path(find_spec("torch").origin).parent
    files = [*torch.glob("lib/lib*c10*.so"), *torch.glob("lib/libtorch_c*.so"), torch / "lib/libtorch_python.so"]
    files += [*torch.parent.glob("nvidia/*/lib/libnccl.so*"), *torch.parent.glob("nvidia/*/lib/libcudart.so*")]
    files += [torch / "distributed/distributed_c10d.py", torch / "nn/functional.py", torch / "serialization.py"]
    if not any("nccl" in path.name for path in files):
        pytest.skip("NCCL was not installed by pip")
    wordings = KNOWN_ERRORS | {needle: needle for needle in FOR_WARNINGS}
    missing = set(wordings.values()) - {"no_torch", "wrapper_is_no_container", "lightning_devices", "lightning_gpus"}
    if not has_nccl2:
        missing.remove("other_gpu_than_the_groups")
    wordings = {text.replace("/dev/shm/nccl", "%s").removesuffix(" cpu"): same for text, same in wordings.items()}
    for path in sorted(files, key=lambda path: path.stat().st_size):
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            missing -= {same for text, same in wordings.items() if same in missing and data.find(text.encode()) >= 0}
    assert not missing
