"""A short set of whole jobs, which scripts/test-surroundings runs on other Pythons, as other users and in sandboxes."""

import os
import signal
import subprocess
import zipfile

import pytest
from harness import ROOT, until

pytestmark = [pytest.mark.surroundings, pytest.mark.real_start]

SURROUNDING = os.environ.get("TEST_SURROUNDING", "")
DAEMON = """
    if os.fork() == 0:
        os.setsid()
        os.fork() or time.sleep(1000)
        os._exit(0)
    os.wait()
"""


@pytest.fixture(autouse=True)
def with_the_surroundings_home(lab):
    del lab.env["XDG_STATE_HOME"]
    if SURROUNDING == "gvisor":  # which lists an interface's addresses in any order, so gloo would mix IPv4 and IPv6
        del lab.env["GLOO_SOCKET_IFNAME"]
    yield
    assert not (lab.folder / "~").exists()
    assert not [job.err for job in lab.jobs if "ddplaunch has a fault" in job.err or "unwatched" in job.err]


def test_healthy(lab):
    code = """
        data = torch.randn(64, 4)
        sampler = torch.utils.data.DistributedSampler(data)
        loader = torch.utils.data.DataLoader(data, 4, sampler=sampler, num_workers=1, multiprocessing_context="fork")
        for epoch in range(3):
            sampler.set_epoch(epoch)
            for batch in loader:
                update(model(batch).square().mean())
            RANK or torch.save(model.state_dict(), "last.pt")
        dist.destroy_process_group()
    """
    report = lab.ddp(code, "--hang-timeout", 20).expect("ok").report
    assert report["training"]["updates"] == 24 and "replicas_differ" in report["checked"] and not report["findings"]
    assert report["start"]["mode"] == ("cold" if SURROUNDING == "gvisor" else "warm"), report["start"]
    assert zipfile.is_zipfile(lab.folder / "last.pt")


def test_crash(lab):
    job = lab.ddp("""
        for step in range(10):
            update(loss_of(1 / ((RANK, step) != (1, 5))))
    """)
    job.expect("crash", [1], "ZeroDivisionError", lab.line("1 / "))


def test_deadlock(lab):
    lab.start("--nproc", 2, ROOT / "examples/skips_a_batch.py").expect("desync", [1], "skipped a backward pass")


def test_nan(lab):
    import torch

    job = lab.ddp("""
        for step in range(10**9):
            update(loss_of(torch.nan if (RANK, step) == (1, 5) else 1))
            RANK or torch.save(model.state_dict(), "last.pt")
    """)
    job.expect("nan", [1], "in step 5")
    assert torch.load(lab.folder / "last.pt")["module.weight"].isfinite().all()


def test_hang(lab):
    code = """
        import ddplaunch
        with ddplaunch.phase("set-up"):  # under gVisor, importing torch can be silent for longer than the timeout
            import torch, torch.distributed as dist
            dist.init_process_group("gloo")
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
            model(torch.ones(4)).backward()
        if RANK == 1:
            time.sleep(1000)  # stuck
        model(torch.ones(4)).backward()
    """
    lab.plain(code, "--hang-timeout", 4).expect("hang", [1], lab.line("# stuck"), "rank 0 waiting in")


def test_restart(lab):
    code = """
        update(loss_of())
        assert RANK == 0 or os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
        dist.barrier()
        dist.destroy_process_group()
    """
    attempts = lab.ddp(code, "--max-restarts", 1).expect("ok").report["attempts"]
    assert [attempt["verdict"]["kind"] for attempt in attempts] == ["crash", "ok"]


def test_smoke(lab):
    job = lab.run("--smoke", ROOT / "examples/resumes_badly.py")
    if "gVisor" in subprocess.getoutput("dmesg") and job.code == 2:  # an older one has no means for a sandbox
        assert "add --no-sandbox" in job.err
        job = lab.start("--smoke", "--no-sandbox", ROOT / "examples/resumes_badly.py")
    job.expect("ok")
    assert min(rank["updates"] for rank in job.report["ranks"]) >= 20


def test_no_survivor(lab):
    """The `lab` fixture looks for them, after a crash and after SIGKILL of the launcher."""
    lab.plain(DAEMON + "    sys.exit(3)").expect("crash", code=3)
    job = lab.plain(DAEMON + "    ready(); time.sleep(1000)")
    lab.await_ready()
    job.process.kill()
    until(lambda: not lab.processes(), 10)


def test_a_warning_signal_reaches_only_the_rank_that_handles_it(lab):
    job = lab.plain("""
        RANK and signal.signal(signal.SIGUSR1, lambda *_: open("go", "w").close())
        ready()
        wait_for("go")
    """)
    lab.await_ready()
    job.named("ddp-keeper").parent().send_signal(signal.SIGUSR1)
    job.expect("ok")
