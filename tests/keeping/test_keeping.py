"""The last good checkpoint survives however a job ends, and a healthy job's files are those of torchrun."""

import os
import shutil
import signal
import subprocess
import sys
import zipfile

import pytest
from harness import DDP, DDPLAUNCH, ROOT, TORCHRUN, until

from ddplaunch.keeping import ledger
from ddplaunch.keeping.plan import Outcome
from ddplaunch.keeping.settle import settle

PUT_BACK = "Put back as before that NaN"
SAVERS = {
    "torch": "torch.save(state, 'last')",
    "rename": "torch.save(state, 'new'); os.replace('new', 'last')",
    "open file": "file = open('last', 'wb'); torch.save(state, file); file.close()",
    "rotation": "torch.save(state, 'new'); step and os.remove('last'); os.rename('new', 'last')",
    "safetensors": "from safetensors.torch import save_file; save_file(state, 'last')",
    "distributed": "import torch.distributed.checkpoint as dcp; dcp.save(state, checkpoint_id='last')",
    "buffer": "held = io.BytesIO(); torch.save(state, held); open('last', 'wb').write(held.getvalue())",
    "pathlib": "file = pathlib.Path('last').open('wb'); torch.save(state, file); file.close()",
    "numpy": "file = open('last', 'wb'); numpy.savez(file, **state); file.close()",
    "backup first": "step and os.rename('last', 'before'); torch.save(state, 'last')",
    "shutil.move": "torch.save(state, 'new'); shutil.move('new', 'last')",
    "cp": "torch.save(state, 'new'); subprocess.run(['cp', 'new', 'last'])",
    "rm": "os.system('rm -f last'); torch.save(state, 'last')",
    "rm by a pattern": "os.system('rm -f las?'); torch.save(state, 'last')",
    "gzip": "file = gzip.open('last', 'wb'); torch.save(state, file); file.close()",
    "TorchScript": "torch.jit.script(model.module).save('last')",
    "folder": "shutil.rmtree('last', True); os.mkdir('last'); torch.save(state, 'last/model.pt')",
}
# Its second save dies half-way, by whatever `fail` does.
CUT_SAVE = """
    torch.save(model.state_dict(), "last.pt")
    os.system("cp last.pt good")
    class Fails:
        def __reduce__(self):
            {fail}
    update(loss_of())
    torch.save([model.state_dict(), Fails()], "last.pt")
"""


def files_of(folder):
    """All that a user could tell a file by, but for its times and its inode."""
    paths = [path for path in sorted(folder.rglob("*")) if not path.is_dir() or "ddplaunch" in path.name]
    return {
        str(path.relative_to(folder)): (
            path.is_symlink() or path.read_bytes(),
            [getattr(path.lstat(), f"st_{name}") for name in ("mode", "uid", "gid", "nlink")],
            os.listxattr(path),
        )
        for path in paths
    }


@pytest.mark.parametrize("folder", ["project", "tmp"])
def test_a_temporary_file_never_gets_its_folder_renamed(lab, folder):
    for name in ("project", "tmp"):
        lab.write("", f"{name}/notes.txt")
    code = f"""
        import tempfile
        torch.save(model.state_dict(), "../{folder}/other.pt")
        for step in range(10**9):
            loss = loss_of()
            update(loss + (loss * 0).sqrt() if step == 2 else loss)
            with tempfile.NamedTemporaryFile(dir="../{folder}", delete=False) as file:
                torch.save(model.state_dict(), file)
            os.replace(file.name, "last.pt")
    """
    script = lab.folder / lab.write(code, preamble=DDP)
    job = lab.start("--nproc", 1, script, cwd=lab.folder / "project", env={"TMPDIR": str(lab.folder / "tmp")})
    job.expect("nan", [0])
    assert not list(lab.folder.glob("*.ruined")) and (lab.folder / folder / "notes.txt").exists()


@pytest.mark.parametrize("saver", SAVERS)
def test_nan_weights_never_replace_a_checkpoint(lab, saver):
    code = f"""
        import gzip, io, numpy, pathlib, shutil, subprocess
        for step in range(10**9):
            loss = loss_of()
            update(loss + (loss * 0).sqrt() if step == 2 else loss)
            state = model.state_dict()
            {SAVERS[saver]}
            step == 1 and os.system("cp -r last good")
    """
    lab.ddp(code, n=1).expect("nan", [0], PUT_BACK)
    ruined_shards = ["nan-.metadata.ruined", "nan-__0_0.distcp.ruined"] if saver == "distributed" else []
    difference = lab.run("-r", "good", "last", launcher=["diff"])
    assert difference.code == bool(ruined_shards)
    assert sorted(difference.out.splitlines()) == [f"Only in last: {name}" for name in ruined_shards]
    assert not [*lab.folder.rglob("*ddplaunch-*"), *lab.folder.rglob("*.kept")]


def test_jobs_that_are_ruined_or_killed_at_random_moments(lab):
    script, tests = ROOT / "scripts/ruin/main.py", ROOT / "tests"
    job = lab.run(script, "--rounds", 11, launcher=[sys.executable], env={"PYTHONPATH": f"{tests}:{ROOT}"})
    assert job.code == 0 and "11 of 11 rounds left a sound checkpoint" in job.out, job.out + job.err


def test_a_forked_worker_is_guarded_in_a_module_that_its_parent_imported(lab):
    lab.write("import torch\ndef save(state): torch.save(state, open('last', 'wb'))", "saving.py")
    lab.write("""
        import shutil, torch, torch.distributed as dist, saving
        def work(rank):
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            model = torch.nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            saving.save(model.state_dict())
            shutil.copy("last", "good")
            (model(torch.ones(2)).sum() * 0).sqrt().backward()
            optimizer.step()
            saving.save(model.state_dict())
        torch.multiprocessing.start_processes(work, start_method="fork")
    """)
    job = lab.start("--nproc", 1, "train.py").expect("nan", [0])
    assert (lab.folder / "last").read_bytes() == (lab.folder / "good").read_bytes()
    assert PUT_BACK in job.screen


def test_a_checkpoint_is_guarded_after_a_roll_back_and_a_later_optimizer(lab):
    job = lab.ddp(
        """
        import copy
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        good = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        update(loss_of(torch.nan))
        torch.save("the batch", "dump")
        model.load_state_dict(good[0]), optimizer.load_state_dict(good[1])
        torch.save(model.state_dict(), "last")
        later = torch.optim.SGD(nn.Linear(1, 1).parameters())
        update(loss_of())
        torch.save(model.state_dict(), "last")
        os.system("cp last good")
        update((loss_of() * 0).sqrt())
        torch.save(model.state_dict(), "last")
    """,
        n=1,
    )
    job.expect("nan", [0], PUT_BACK)
    assert (lab.folder / "last").read_bytes() == (lab.folder / "good").read_bytes()


def test_what_is_saved_counts_and_a_dump_to_a_new_file_is_written(lab):
    code = """
        best = {name: value.clone() for name, value in model.state_dict().items()}
        for scale in (1, torch.nan):
            update(loss_of(scale))
            torch.save(best | {"loss": loss_of(scale)}, "best")
            with open("opened", "wb") as file:
                torch.save(best, file)
        torch.save(model.state_dict(), "dump")
        assert torch.load("opened")["module.weight"].equal(best["module.weight"])
    """
    lab.ddp(code, n=1).expect("nan", [0], "/nan-dump.ruined")
    assert not list(lab.folder.glob("nan-best*")) and not list(lab.folder.glob("nan-opened*"))
    assert zipfile.ZipFile(lab.folder / "nan-dump.ruined").testzip() is None


def test_a_model_beside_an_idle_one_goes_on_and_its_last_good_weights_are_kept(lab):
    code = """
        idle = torch.optim.SGD(nn.Linear(1, 1).parameters())
        for step in range(120):
            update(loss_of(torch.nan if step == 3 else 1))
            torch.save(model.state_dict(), "last")
            step == 2 and os.system("cp last good")
    """
    lab.ddp(code, n=1).expect("ok", [], "/last is kept as")
    assert (lab.folder / "last.ddplaunch-kept").read_bytes() == (lab.folder / "good").read_bytes()


def test_a_final_save_that_is_too_large_to_check_does_not_cost_the_checkpoint(lab):
    code = """
        state = model.state_dict() | {"frozen": torch.ones(20_000_000)}
        for step in range(3):
            loss = loss_of()
            update(loss + (loss * 0).sqrt() if step == 2 else loss)
            torch.save(state, "last")
            step == 1 and os.system("cp last good")
    """
    lab.ddp(code, n=1).expect("nan", [0], PUT_BACK)
    assert subprocess.run(["cmp", "good", "last"], cwd=lab.folder).returncode == 0


def test_a_checkpoint_that_a_later_attempt_has_removed_is_not_named(lab):
    code = """
        if os.path.exists("last.pt"):
            os.remove("last.pt")
        else:
            update(loss_of()), torch.save(model.state_dict(), "last.pt")
        sys.exit(3)
    """
    job = lab.ddp(code, "--max-restarts", 1, n=1).expect("crash", [0], code=3)
    assert "checkpoint is" in job.err and "checkpoint is" not in job.screen


def test_a_running_job_whose_record_cannot_be_read_loses_nothing_that_it_keeps(lab):
    running = lab.ddp("update(loss_of()); torch.save(model.state_dict(), 'last.pt'); ready(); time.sleep(1000)", n=1)
    lab.await_ready(1)
    (record,) = lab.folder.glob("state/ddplaunch/runs/*/run.json")
    record.write_text('{"format": 99}')
    code = f"from ddplaunch.runtime.checkpoints import left_by; left_by({record.parent.name!r})"
    assert lab.run("-c", code, launcher=[sys.executable]).code == 0
    running.process.terminate()
    running.expect("interrupted", None, "/last.pt, saved after 1 step", code=143)


def test_ruined_folders_that_were_rotated_away_stay_away(lab):
    code = """
        import shutil
        for step in range(10**9):
            update(loss_of(torch.nan if step == 3 else 1))
            os.makedirs(f"out/step{step}")
            torch.save(model.state_dict(), f"out/step{step}/model.pt"), torch.save(step, f"out/step{step}/step.pt")
            step and shutil.rmtree(f"out/step{step - 1}")
            assert os.listdir("out") == [f"step{step}"]
    """
    lab.ddp(code, n=1).expect("nan", [0], "out/step2/model.pt, saved after 3 steps")
    # The stop may come between the making of a folder and its first save.
    assert {path.parent.name for path in lab.folder.glob("out/step*/*")} == {"step2"}


def test_a_crash_undoes_nothing_that_the_script_has_meant(lab):
    code = """
        import contextlib, pathlib, tempfile
        for step in range(3):
            update(loss_of())
            torch.save(model.state_dict() | {"step": step}, "last.pt"), torch.save(model.state_dict(), "resume.pt")
            pathlib.Path("last.pt.done").unlink(missing_ok=True), pathlib.Path("last.pt.done").touch()
            with contextlib.suppress(Exception):
                torch.save(lambda: 0, "export.pt")
        with tempfile.TemporaryDirectory(dir=".") as cache:
            torch.save(model.state_dict(), f"{cache}/features.pt")
            update(loss_of())
            os.remove("resume.pt")
            raise KeyError
    """
    job = lab.ddp(code, n=1).expect("crash", [0], "/last.pt, saved after 3 steps", code=1)
    assert sorted(path.name for path in lab.folder.rglob("*.pt*")) == ["export.pt", "last.pt", "last.pt.done"]
    assert "files_put_back" not in job.verdict["facts"]


def test_a_restart_resumes_from_the_good_file_and_not_from_a_newer_ruined_one(lab):
    code = """
        import glob
        if saved := sorted(glob.glob("step*")):
            print(saved[-1], all(each.isfinite().all() for each in torch.load(saved[-1]).values()))
            sys.exit()
        for step in range(9):
            update(loss_of(torch.nan if step == 3 else 1))
            torch.save(model.state_dict(), f"step{step}.pt")
    """
    job = lab.ddp(code, "--max-restarts", 1, "--restart-on-nan", n=1).expect("ok")
    assert job.out == "step2.pt True\n" and (lab.folder / "nan-step3.pt.ruined").exists()


@pytest.mark.parametrize(
    ("fail", "code"), [("os.kill(os.getpid(), 9)", 137), ("raise KeyError", 1)], ids=["killed", "raises"]
)
def test_a_save_that_is_cut_short_leaves_the_file_before_it(lab, fail, code):
    job = lab.ddp(CUT_SAVE.format(fail=fail), n=1).expect("crash", [0], "checkpoint is", "/last.pt", code=code)
    assert (lab.folder / "last.pt").read_bytes() == (lab.folder / "good").read_bytes()
    assert "is incomplete" not in job.screen and not list(lab.folder.rglob("*ddplaunch-*"))


def test_a_cut_save_to_a_new_name_is_renamed(lab):
    code = """
        import resource
        update(loss_of())
        torch.save(model.state_dict(), "step1.pt")
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
        update(loss_of())
        torch.save([model.state_dict(), torch.ones(10**5)], "step2.pt")
    """
    lab.ddp(code, n=1).expect("crash", [0], "/cut-step2.pt.incomplete", "/step1.pt, saved after 1 step", code=1)


def test_when_all_our_processes_are_killed_the_kept_file_is_pointed_at(lab):
    job = lab.ddp(CUT_SAVE.format(fail="ready(); time.sleep(1000)"), n=1)
    lab.await_ready(1)
    for sent in (signal.SIGSTOP, signal.SIGKILL):
        for process in lab.processes():
            process.send_signal(sent)
    job.wait(), until(lambda: not lab.processes())
    assert (lab.folder / "last.pt.ddplaunch-kept").read_bytes() == (lab.folder / "good").read_bytes()
    assert "/last.pt.ddplaunch-kept" in lab.run("report").err
    later = lab.plain("wait_for('seen')", n=1)
    until(lambda: "/last.pt.ddplaunch-kept" in later.err)
    lab.touch("seen")
    later.expect("ok")


def test_an_interrupt_names_the_last_checkpoint(lab):
    job = lab.ddp("update(loss_of()); torch.save(model.state_dict(), 'last.pt'); ready(); time.sleep(1000)", n=1)
    lab.await_ready(1)
    job.process.terminate()
    job.expect("interrupted", None, f"The last good checkpoint is {lab.folder}/last.pt, saved after 1 step", code=143)


HEALTHY = """
    import pickle, shutil
    os.chdir(sys.argv[1])
    for name in ("private", "linked", "target", "labelled"):
        torch.save(model.state_dict(), name)
    os.chmod("private", 0o600), os.link("linked", "twin"), os.symlink("target", "pointer")
    if os.geteuid() == 0:
        os.chown("private", 1, 1)
    try:
        os.setxattr("labelled", "user.label", b"x")
    except OSError:  # a file system without them
        pass
    for step in range(6):
        before = {name: value.clone() for name, value in model.state_dict().items()}
        update(loss_of(torch.nan if step == 2 else 1))
        state = model.state_dict()
        for name in ("plain", "private", "linked", "pointer", "labelled", f"step{step}.pt", "new"):
            torch.save(state, name)
        os.replace("new", "renamed"), shutil.copyfile("renamed", "copied")
        with open("pickled", "wb") as file:
            pickle.dump({name: value.numpy() for name, value in state.items()}, file)
        step > 1 and os.remove(f"step{step - 2}.pt")
        print(sorted(os.listdir()))
        if step == 2:
            model.load_state_dict(before), optimizer.state.clear()
"""


def test_a_job_that_recovers_sees_and_leaves_the_files_that_it_would_under_torchrun(lab):
    script, jobs = lab.write(HEALTHY, preamble=DDP), {}
    for name, launcher in (("ours", DDPLAUNCH), ("theirs", TORCHRUN)):
        (lab.folder / name).mkdir()
        jobs[name] = lab.start("--standalone", script, name, launcher=[launcher])
    assert jobs["ours"].expect("ok").out == jobs["theirs"].wait().out
    assert files_of(lab.folder / "ours") == files_of(lab.folder / "theirs")
    assert not list((lab.folder / "state/ddplaunch/kept").glob("*"))


@pytest.fixture
def on_small_disk(lab):
    """A launcher under which `disk` holds that many MB. What is left there is copied to `left`."""
    unshare = ["unshare", "--user", "--map-root-user", "--mount"]
    (lab.folder / "disk").mkdir()
    mount = "mount -t tmpfs -o size={}m none disk"
    trial = shutil.which("unshare") and lab.run("-c", mount.format(1), launcher=[*unshare, "sh"])
    if not trial or trial.code:
        pytest.skip("this machine allows no mount namespace")
    run = ' && "$@"; code=$?; cp -r disk left; exit $code'
    return lambda size: [*unshare, "sh", "-c", mount.format(size) + run, "sh", DDPLAUNCH]


LARGE = """
    import shutil
    model = DDP(nn.Linear(4, 1 << 18, bias=False))  # 4 MB
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    state = model.state_dict()
"""


@pytest.mark.parametrize(
    ("size", "save"),
    [
        (5, "torch.save(state, 'disk/last.pt')"),
        (9, "torch.save(state | {'more': torch.ones(step << 18)}, 'disk/last.pt')"),
        (5, "file = open('disk/last.pt', 'wb'); torch.save(state, file); file.close()"),
        (5, "step and os.remove('disk/last.pt'); torch.save(state, 'disk/last.pt')"),
        (9, "torch.save(state, 'disk/new'); os.replace('disk/new', 'disk/last.pt')"),
    ],
    ids=["in place", "growing", "opened", "deleted first", "renamed"],
)
def test_a_save_that_fits_under_torchrun_fits(lab, on_small_disk, size, save):
    code = f"{LARGE}    for step in range(4): update(loss_of()); {save}; torch.load('disk/last.pt')"
    lab.ddp(code, n=1, launcher=on_small_disk(size)).expect("ok")
    assert os.listdir(lab.folder / "left") == ["last.pt"]


def test_a_full_disk_does_not_cost_the_checkpoint(lab, on_small_disk):
    code = f"""{LARGE}
    update(loss_of())
    torch.save(state, "disk/last.pt"), shutil.copy("disk/last.pt", "good")
    update(loss_of())
    torch.save(state | {{"more": torch.ones(1 << 22)}}, "disk/last.pt")
    """
    lab.ddp(code, n=1, launcher=on_small_disk(10)).expect("crash", [0], "disk", code=1)
    assert subprocess.run(["cmp", "good", "left/last.pt"], cwd=lab.folder).returncode == 0


@pytest.mark.fast
def test_what_is_left_of_a_half_removed_ruined_folder_is_renamed(tmp_path):
    (tmp_path / "out/step-9").mkdir(parents=True)
    changes = [ledger.Change(str(tmp_path / "out/step-9"), 9, content="ruined", is_shard=True)]
    ledger.write(str(tmp_path / "kept"), ledger.Ledger(changes, 4, 5))
    settle(str(tmp_path / "kept"), Outcome("nan"))
    assert os.listdir(tmp_path / "out") == ["nan-step-9.ruined"]
