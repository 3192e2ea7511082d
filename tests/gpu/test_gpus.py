"""Through the real NVML binding, against a stand-in for the driver's library."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import stand_in
from harness import until
from hypothesis import strategies as st
from seeded import given

from ddplaunch.errors import LaunchError
from ddplaunch.gpu import devices, host, memory, nccl, numa
from ddplaunch.gpu.nvml import Gpu, Usage
from ddplaunch.protocol.facts import CrowdedGpu

IDLE = "A6000 0 0"


@pytest.fixture
def gpus(lab):
    if not shutil.which("cc"):
        pytest.skip("the stand-in needs a C compiler")
    lab.env |= stand_in.nvml_variables(lab.folder)

    def install(*lines):
        (lab.folder / "gpus.new").write_text("".join(f"{line}\n" for line in lines))
        (lab.folder / "gpus.new").replace(lab.folder / "gpus")

    return install


@pytest.mark.parametrize(
    ("mask", "flags", "ranks", "new_mask"),
    [
        (None, [], 8, None),
        ("3,1", [], 2, None),
        ("0,2,-1,1", [], 2, None),
        ("", [], 1, None),
        (None, ["--gpus", "6, 7"], 2, "6,7"),
        (None, ["--gpus", "1-3 5"], 4, "1,2,3,5"),
        ("4,5,6,7", ["--gpus", "1,0"], 2, "5,4"),
        ("4,5,6,7", ["--gpus", "6,7"], 2, "6,7"),
        ("4,5", ["--gpus", "gpu-5a"], 1, "5"),
        ("GPU-2a,GPU-3abc-def", ["--gpus", "1"], 1, "GPU-3abc-def"),
    ],
)
def test_one_rank_for_each_chosen_gpu(lab, gpus, mask, flags, ranks, new_mask):
    gpus(*[IDLE] * 8)
    job = lab.run("--dry-run", *flags, lab.write(""), env={} if mask is None else {"CUDA_VISIBLE_DEVICES": mask})
    assert job.out.count("# rank ") == ranks, job.err
    assert re.findall(r"^CUDA_VISIBLE_DEVICES=(.*)", job.out, re.MULTILINE) == [new_mask] * bool(new_mask)


def test_mig_instances(lab, gpus):
    gpus("A100 0 2")
    env = {"CUDA_VISIBLE_DEVICES": "MIG-100abc-def,MIG-101abc-def"}
    assert "only one MIG instance" in lab.run("--dry-run", lab.write(""), env=env).out
    job = lab.plain("print(os.environ['CUDA_VISIBLE_DEVICES'])", "--virtual-local-rank", n="gpu", env=env)
    assert sorted(job.expect("ok").out.split()) == ["MIG-100abc-def", "MIG-101abc-def"]


@given(st.lists(st.integers(0, 7), unique=True), st.lists(st.integers(0, 9), unique=True, min_size=1))
def test_a_selection_never_widens_the_mask(mask, chosen):
    environment = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, mask))}
    visible = devices.visible_devices(environment, [Gpu(index, f"GPU-{index}") for index in range(8)])
    try:
        selected = devices.select(visible, list(map(str, chosen)), environment).changes["CUDA_VISIBLE_DEVICES"]
    except LaunchError:
        assert max(chosen) >= len(mask)
    else:
        assert len(set(selected.split(",")) & set(map(str, mask))) == len(chosen)


@given(st.text("0123,- x", max_size=8) | st.sampled_from(["GPU-a,GPU-b", "GPU-a,0", "0,GPU-a", "MIG-a,MIG-a"]))
def test_masks_are_read_as_torch_reads_them(mask):
    import torch

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", mask)
        try:
            theirs = torch.cuda._parse_visible_devices()
        except ValueError:  # it cannot read a lone "-"
            return
    assert "-0" in mask or devices.parse_mask(mask) == list(map(str, theirs))


def test_rocm_selects_within_rocr_through_hip():
    environment = {"ROCR_VISIBLE_DEVICES": "4,5,6"}
    visible = devices.visible_devices(environment, [], rocm_gpus=8)
    assert len(visible.devices) == 3
    assert devices.select(visible, ["2"], environment).changes == {"HIP_VISIBLE_DEVICES": "2"}


def test_warnings_before_the_start(lab, gpus):
    gpus(IDLE, "A6000 40000 0 4242:40000")
    job = lab.plain("", n=3, env={"NCCL_P2P_DISABLE": "true"}).expect("ok")
    for text in (
        "3 ranks, but only 2 visible GPUs",
        "GPU 1 already has 39.1 GB",
        "pid 4242",
        "write NCCL_P2P_DISABLE=1",
    ):
        assert text in " ".join(job.report["warnings"])


def test_gpu_0_filling_up_and_memory_that_comes_back_late(lab, gpus):
    gpus(IDLE, IDLE)
    code = """
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
            sys.exit(not os.path.exists("freed"))
        open(f"pid{RANK}", "w").write(str(os.getpid()))
        ready(); wait_for("go"); sys.exit(1)
    """
    job = lab.plain(code, "--max-restarts", 1)
    lab.await_ready()
    first, second = lab.read("pid0"), lab.read("pid1")
    gpus(f"A6000 1500 0 {first}:900 {second}:600", f"A6000 900 0 {second}:900")
    until(lambda: "--set-device" in job.err)
    assert json.loads(lab.run("top", "--json").out)["ranks"][1]["gpu_percent"] == 97
    lab.touch("go")
    until(lambda: json.loads(lab.run("ps", "--json").out)[0]["state"] == "stopping")
    lab.touch("freed")
    gpus(IDLE, IDLE)
    assert job.expect("ok").err.count("rank 1 also took 600 MB on GPU 0") == 1


def test_pids_of_another_namespace_and_strangers():
    before, now = [Usage(), Usage()], [Usage(used=1 << 30, processes={71: 1, 72: 5 << 20}), Usage(processes={72: 1})]
    assert memory.crowding([11, 12], before, now) == CrowdedGpu([1], 5 << 20)
    assert memory.still_held(before, now, lambda pid: False) == {0: 1 << 30}
    assert memory.still_held(before, now, lambda pid: pid == 71) == {}


FAILS_ON_GO = "ready(); wait_for('go'); time.sleep(1000) if RANK == 0 else 1 / 0"


def fail_after(lab, **files):
    """Each keyword is a fault and its GPU, such as xid_1=79, that appears while the job runs."""
    job = lab.plain(FAILS_ON_GO)
    lab.await_ready()
    for name, number in files.items():
        lab.write(str(number), name.replace("_", "."))
    lab.touch("go")
    return job.expect("crash", [1], "ZeroDivisionError", code=1)


def test_a_broken_gpu_comes_first_in_the_report(lab, gpus):
    gpus(IDLE, IDLE, IDLE)
    lab.write("5", "ecc.1")  # from before the job
    job = fail_after(lab, xid_1=79, ecc_1=7, recovery_1=1, xid_2=48)
    host, screen = job.report["host"], job.screen
    assert screen.index(f"GPU 1 on {host} reported Xid 79") < screen.index("Traceback")
    assert "2 uncorrected ECC errors" in screen and "needs a reset" in screen and "Suspect the hardware" in screen
    assert [(fault["gpu"], fault["kind"]) for fault in job.verdict["gpu_faults"]] == [
        ("1", kind) for kind in ("xid", "ecc", "recovery")
    ]


def test_an_xid_that_programs_cause_does_not_blame_the_hardware(lab, gpus):
    gpus(IDLE, IDLE)
    screen = fail_after(lab, xid_1=31).screen
    assert "usually comes from the program" in screen and "hardware" not in screen


def test_a_stalled_job_is_told_of_its_gpu(lab, gpus):
    gpus(IDLE, IDLE)
    job = lab.plain("RANK and open('xid.1', 'w').write('74'); time.sleep(1000)", "--hang-timeout", 2)
    job.expect("hang", None, "Xid 74 (an NVLink error)")


def test_questions_about_health_that_fail_change_nothing(lab, gpus):
    gpus(IDLE, IDLE)
    lab.write("3", "error.0"), lab.write("999", "error.1")
    job = fail_after(lab, xid_1=79, ecc_0=1)
    assert job.verdict["gpu_faults"] == job.report["warnings"] == []


def test_nccl_flags_beat_the_environment_and_its_log_reaches_the_report(lab):
    job = lab.plain(
        """
        print(sorted((key, value) for key, value in os.environ.items() if key.startswith(("NCCL", "GLOO")) and "FILE" not in key))
        open(os.environ["NCCL_DEBUG_FILE"], "w").write(f"h:{RANK} [0] misc/socket.cc:1 NCCL WARN no route\\n")
        """,
        *(
            "--nccl-p2p-level",
            " nvl",
            "--nccl-ib-off",
            "--nccl-shm-off",
            "--nccl-ifname",
            "=lo",
            "--nccl-debug",
            "warn",
        ),
        *("--nccl", "proto = simple,ll", "--set-device"),
        env={"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "0"},
    ).expect("ok")
    expected = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "WARN", "NCCL_IB_DISABLE": "1", "NCCL_P2P_LEVEL": "NVL"}
    expected |= {"NCCL_P2P_DISABLE": "0"}
    expected |= {"NCCL_PROTO": "Simple,LL", "NCCL_SHM_DISABLE": "1", "NCCL_SOCKET_IFNAME": "=lo"}
    assert job.out.splitlines() == [str(sorted(expected.items()))] * 2
    assert ["no route" in warning for warning in job.report["warnings"]] == [True]


def test_inherited_nccl_settings():
    def warned(**environment):
        return " ".join(nccl.inherited_warnings(environment, {}))

    assert not warned(NCCL_DEBUG="info", NCCL_P2P_DISABLE="1", NCCL_VERSION="2.30.7-1", NCCL_P2P_LEVEL="2")
    assert "NCCL_P2P_LEVEL=NVL" in warned(NCCL_P2P_LEVEL="nvl")
    assert "did you mean NCCL_P2P_DISABLE" in warned(NCCL_DISABLE_P2P="1")
    assert not warned(
        NCCL_P2P_LEVEL="NVB", NCCL_NET_GDR_LEVEL="C2C", NCCL_CUMEM_HOST_ENABLE="-1", NCCL_SHARP_DISABLE="1"
    )
    assert "ignore" not in warned(NCCL_ALGO="fastest") != ""
    assert "from 0 to 31" in warned(NCCL_IB_TIMEOUT="long")


@pytest.mark.parametrize(("text", "for_gloo"), [("ib", "ibx0"), ("^lo,docker", "ethx0"), ("=ibx1, ethx0", "ibx1")])
def test_interfaces_are_translated_for_gloo(text, for_gloo):
    assert nccl.interface_variables(text, ["lo", "dockerx", "ethx0", "ibx0", "ibx1"])["GLOO_SOCKET_IFNAME"] == for_gloo


@pytest.mark.parametrize(
    ("mode", "cpus"),
    [
        ("node", [(0, 1, 2, 3), (0, 1, 2, 3), (4, 5, 6)]),
        ("socket", [(0, 1, 2, 3, 4, 5, 6)] * 3),
        ("exclusive", [(0, 1), (2, 3), (4, 5, 6)]),
        ("core-complex", [(0, 1, 2), (3,), (4, 5)]),
    ],
)
def test_numa_binding(lab, mode, cpus):
    for bus, node in enumerate([0, 0, 1]):
        lab.write(str(node), f"bus/pci/devices/0000:0{bus}:00.0/numa_node")
        lab.write(f"{4 * node}-{4 * node + 3}", f"devices/system/node/node{node}/cpulist")
    for cpu in range(8):
        files = {"topology/physical_package_id": "0", "topology/thread_siblings_list": f"{cpu & ~1},{cpu | 1}"}
        files |= {"cache/index3/level": "3", "cache/index3/shared_cpu_list": f"{cpu // 3 * 3}-{cpu // 3 * 3 + 2}"}
        for name, text in files.items():
            lab.write(text, f"devices/system/cpu/cpu{cpu}/{name}")
    buses = [f"00000000:0{bus}:00.0" for bus in range(3)]
    assert list(numa.bindings(mode, buses, set(range(7)), str(lab.folder))) == cpus


def test_acs_and_iommu_hints(lab):
    config = bytearray(4096)
    config[0x100:0x104], config[0x140:0x142] = (0x140 << 20 | 1).to_bytes(4, "little"), b"\x0d\0"
    assert not host.redirects_p2p(config)
    config[0x146] = 1
    assert host.redirects_p2p(config)
    lab.write("", "class/iommu/dmar0"), lab.write("DMA-FQ", "kernel/iommu_groups/1/type")
    assert "iommu=pt" in host.iommu(True, str(lab.folder)).advice


def break_all_reduce(lab, when):
    """Makes torch give wrong values, in any Python that this lab starts."""
    lab.env["PYTHONPATH"] = str(lab.folder / "faulty")
    lab.write(
        f"""
        import os, sys, time
        if sys.argv[0].endswith("selftest.py") and {when}:
            import torch.distributed as dist
            real = dist.all_reduce
            def all_reduce(tensor):
                real(tensor)
                tensor[-1] = 0
            dist.all_reduce = all_reduce
        """,
        "faulty/sitecustomize.py",
    )


WITH_P2P = "os.environ['NCCL_P2P_DISABLE'] != '1'"


def test_doctor_says_when_the_interpreter_has_no_torch(lab):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", lab.folder / "bare"], check=True)
    job = lab.run("doctor", "--python", "bare/bin/python", "--timeout", "off")
    assert job.code == 1 and "has no torch" in job.out, job.err


def test_doctor_on_a_healthy_machine(lab):
    job = lab.run("doctor")
    assert job.code == 0, job.out + job.err
    for text in (
        "torch 2.",
        "/dev/shm",
        "IOMMU",
        "ACS",
        "open files",
        "host name",
        "GB/s",
        "ddplaunch --nproc 2 train.py",
    ):
        assert text in job.out


def test_doctor_describes_the_gpus_that_it_cannot_use(lab, gpus):
    gpus(IDLE, IDLE)
    job = lab.run("doctor")
    assert job.code == 1 and all(
        text in job.out for text in ("999.1", "A6000", "host bridge, P2P claimed: 0-1", "no torch that can run nccl")
    )


@pytest.mark.parametrize(("when", "setting"), [(WITH_P2P, "1"), ("True", "0"), ("False", "0")])
def test_auto_turns_p2p_off_only_if_that_is_what_fails(lab, when, setting):
    break_all_reduce(lab, when)
    job = lab.plain("print(os.environ.get('NCCL_P2P_DISABLE'))", "--nccl-p2p", "auto").expect("ok")
    assert job.out.split() == [setting] * 2
    assert ("wrong values" in "".join(job.report["warnings"])) == (when != "False")


def test_the_doctor_lists_interfaces_where_a_sandbox_hides_their_states(monkeypatch):
    def refuse():
        raise OSError("not supported")

    monkeypatch.setattr("psutil.net_if_stats", refuse)
    assert "lo 127.0.0.1" in host.network()[0].value
