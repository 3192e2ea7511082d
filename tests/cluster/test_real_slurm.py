"""A private slurmctld, two slurmd and munged, all on loopback."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from harness import DDP, ROOT, free_port, until
from terminal import Terminal

pytestmark = pytest.mark.slurm

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=10
SlurmUser=root
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/{tracking}
SchedulerParameters=batch_sched_delay=0,sched_interval=1
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=node1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2
NodeName=node2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2
PartitionName=all Nodes=node[1-2] Default=YES State=UP
"""
TRAP = "trap exit TERM;"  # as in examples/job.sbatch
SAVING = """
    asked = []
    for signum in signal.SIGTERM, signal.SIGUSR1:
        signal.signal(signum, lambda signum, _: asked.append(signum))
    while True:
        update(loss_of())
        ready()
        time.sleep(0.05)
        if __import__("ddplaunch").any_rank(signal.SIGUSR1 in asked):
            torch.save(model.state_dict(), f"warned{RANK}")
        if __import__("ddplaunch").any_rank(signal.SIGTERM in asked):
            torch.save(model.state_dict(), f"saved{RANK}")
            break
"""


def tracking_of_processes(folder):
    """Slurm's default, where it can make cgroups without asking systemd."""
    has_freezer = os.access("/sys/fs/cgroup/freezer/tasks", os.W_OK)
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    print(f"\nSlurm tracks processes by {'cgroup' if has_freezer else 'linuxproc'}")
    return "cgroup" if has_freezer else "linuxproc"


@pytest.fixture(scope="module")
def configuration():
    with tempfile.TemporaryDirectory() as name:
        folder, daemons = Path(name), []
        folder.chmod(0o755)
        ports = [free_port() + 3000 * position for position in (-1, -2, -3)]
        path = folder / "slurm.conf"
        host, tracking = socket.gethostname().split(".")[0], tracking_of_processes(folder)
        path.write_text(CONFIGURATION.format(host=host, ports=ports, folder=folder, tracking=tracking))
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        environment = os.environ | {"SLURM_CONF": str(path)}

        def start(command):
            with open(folder / "daemons.log", "ab") as log:
                daemons.append(subprocess.Popen(command.split(), env=environment, stdout=log, stderr=log))

        try:
            files = f"--key-file {folder}/key --pid-file {folder}/munge.pid --seed-file {folder}/seed"
            start(f"munged --foreground --force --socket {folder}/munge.socket {files}")
            until((folder / "munge.socket").exists)
            for command in ("slurmctld -D", "slurmd -D -N node1", "slurmd -D -N node2"):
                start(command)
            state = ["sinfo", "--noheader", "--format", "%D %T"]
            until(lambda: subprocess.run(state, env=environment, capture_output=True).stdout == b"2 idle\n", 60)
            yield str(path)
        finally:
            for daemon in daemons[::-1]:
                daemon.terminate()
                daemon.wait()
            for name in ("node1", "node2"):
                with contextlib.suppress(OSError):
                    os.rmdir(f"/sys/fs/cgroup/freezer/slurm_{name}")


@pytest.fixture
def slurm(lab, configuration):
    lab.env["SLURM_CONF"] = configuration
    return lambda command, *words: lab.run(*words, launcher=[command], env={"DDPLAUNCH_REPORT": ""})


def submit(lab, slurm, *flags):
    lab.write(SAVING, preamble=DDP)
    submitted = slurm(
        "sbatch", "--parsable", "--nodes", 2, "--output", "log", *flags, "--wrap", f"{TRAP} srun ddplaunch train.py"
    )
    until(lambda: len(list(lab.folder.glob("ready?"))) == 2)
    return submitted.out.strip()


def await_saved_end(lab):
    until(lambda: not lab.processes(), 180)
    assert len(list(lab.folder.glob("saved?"))) == 2, lab.read("log")
    assert lab.read("log").count("ddplaunch: interrupted") == 2, lab.read("log")


def test_srun_needs_no_flags(slurm):
    job = slurm("srun", "--nodes", 2, "ddplaunch", ROOT / "examples/train.py")
    assert job.code == 0 and job.out.count("accuracy") == 1 and job.err.count("ddplaunch: ok") == 2, job.err


def test_srun_from_an_interactive_shell_starts_one_job(lab, slurm):
    nested = f"srun --overlap --nodes 2 --ntasks 2 ddplaunch {ROOT / 'examples/train.py'}"
    shell = Terminal(lab, ["--nodes", 2, "--pty", "sh", "-c", nested], launcher=["srun"], env={"DDPLAUNCH_REPORT": ""})
    assert shell.wait().err.count("accuracy") == 1 and shell.err.count("ddplaunch: ok") == 2, shell.err


def test_one_verdict_and_its_exit_code(slurm):
    job = slurm("srun", "--nodes", 2, "ddplaunch", ROOT / "examples/skips_a_batch.py")
    assert job.code == 70 and job.err.count("rank 1 skipped a backward pass") == 2, job.err


def test_several_tasks_a_node(slurm):
    job = slurm("srun", "--nodes", 2, "--ntasks-per-node", 2, "ddplaunch", ROOT / "examples/train.py")
    assert job.code == 2 and "--ntasks-per-node=1" in job.err


def test_scancel_lets_the_script_save(lab, slurm):
    slurm("scancel", submit(lab, slurm))
    await_saved_end(lab)


def test_a_warning_signal_and_then_the_time_limit(lab, slurm):
    submit(lab, slurm, "--time", 2, "--signal", "USR1@60")
    until(lambda: len(list(lab.folder.glob("warned?"))) == 2)
    assert not list(lab.folder.glob("saved?"))
    await_saved_end(lab)


SLICED = """
    asked, first = [], 0
    signal.signal(signal.SIGUSR1, lambda *_: asked.append(1))
    if "--resume" in sys.argv:
        saved = torch.load("last.pt")
        model.load_state_dict(saved["model"]), optimizer.load_state_dict(saved["optimizer"])
        first = saved["step"]
    piece = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    for step in range(first, 60):
        torch.manual_seed(step * 2 + RANK)
        update(loss_of())
        if "--slowly" in sys.argv and step in (19, 39):  # the step in which the time runs out
            open(f"waiting{piece}.{RANK}", "w").close()
            while not asked:
                __import__("ddplaunch").beat(), time.sleep(0.1)
            RANK or torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}, "last.pt")
            time.sleep(1000)
    RANK or print("slice", piece, "weights", model.module.weight.tolist())
    dist.barrier()
"""


def submit_sliced(lab, slurm, *flags):
    command = f"{TRAP} srun --kill-on-bad-exit ddplaunch --requeue --restart-args=--resume train.py --slowly"
    words = ["--parsable", "--nodes", 2, "--output", "log", "--open-mode", "append", "--time", 2, *flags]
    return slurm("sbatch", *words, "--wrap", command).out.strip()


def await_end(slurm, job):
    until(lambda: time.sleep(1) or not slurm("squeue", "--noheader", "--jobs", job).out, 400)
    return slurm("scontrol", "show", "job", job).out


def test_a_job_of_three_slices_ends_with_the_weights_of_an_unbroken_one(lab, slurm):
    lab.write(SLICED, preamble=DDP)
    unbroken = slurm("srun", "--nodes", 2, "ddplaunch", "train.py").out.partition("weights")[2]
    shown, log = await_end(slurm, submit_sliced(lab, slurm, "--signal", "USR1@60")), lab.read("log")
    assert "JobState=COMPLETED" in shown and "Restarts=2" in shown, log
    assert unbroken and f"slice 2 weights{unbroken}" in log and "warning" not in log, log


def test_scancel_ends_a_job_for_good_even_after_the_warning(lab, slurm):
    lab.write(
        SLICED.replace("time.sleep(1000)", "RANK or os.system('scancel $SLURM_JOB_ID'); time.sleep(1000)"), preamble=DDP
    )
    job = submit_sliced(lab, slurm)
    until(lambda: len(list(lab.folder.glob("waiting0.?"))) == 2)
    slurm("scancel", "--signal", "USR1", job)
    shown = await_end(slurm, job)
    assert "JobState=CANCELLED" in shown and "Restarts=0" in shown and "is not requeued" in lab.read("log"), lab.read(
        "log"
    )


def test_the_doctor_needs_no_flags(slurm):
    job = slurm("srun", "--nodes", 2, "ddplaunch", "doctor")
    assert job.code == 0 and job.out.count("GB/s") == 1 and "srun ddplaunch train.py" in job.out, job.out + job.err
