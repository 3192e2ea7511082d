"""A healthy job's files are those of torchrun, and a `torch.save` of its weights is atomic."""

import contextlib
import os
import shutil
import signal
import subprocess

import pytest
from harness import DDP, DDPLAUNCH, TORCHRUN, until

from ddplaunch.checkpoints import atomic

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


HEALTHY = """
    import pickle, shutil, tempfile
    os.chdir(sys.argv[1]), os.mkdir("é")
    names = ("plain", "two.dots.pt", "private", "linked", "pointer", "labelled", "é/last.pt")
    os.symlink("target.pt", "pointer")
    for name in names:
        torch.save(model.state_dict(), name)
    os.chmod("private", 0o600), os.link("linked", "twin")
    if os.geteuid() == 0:
        os.chown("private", 1, 1)
    try:
        os.setxattr("labelled", "user.label", b"x")
    except OSError:  # a file system without them
        pass
    sys.addaudithook(lambda event, _: event == "sys.addaudithook" and print("an audit hook"))
    held = tempfile.NamedTemporaryFile(dir="é")
    for step in range(4):
        update(loss_of() + (torch.nan if step == 2 else 0))  # which leaves the weights finite
        state = model.state_dict()
        for name in (*names, f"step{step}.pt", "new"):
            torch.save(state, name)
        os.replace("new", "renamed"), shutil.copyfile("renamed", "copied")
        with open("pickled", "wb") as file:
            pickle.dump({name: value.numpy() for name, value in state.items()}, file)
        step > 1 and os.remove(f"step{step - 2}.pt")
        torch.save(state, held.name), held.seek(0)
        print(sorted(os.listdir()), torch.load(held))
    held.close()
"""


def test_a_healthy_job_sees_and_leaves_the_files_that_it_would_under_torchrun(lab):
    script, jobs = lab.write(HEALTHY, preamble=DDP), {}
    for name, launcher in (("ours", DDPLAUNCH), ("theirs", TORCHRUN)):
        (lab.folder / name).mkdir()
        jobs[name] = lab.start("--standalone", script, name, launcher=[launcher])
    assert jobs["ours"].expect("ok").out == jobs["theirs"].wait().out
    assert files_of(lab.folder / "ours") == files_of(lab.folder / "theirs")


def test_only_a_save_of_the_weights_gets_a_new_inode(lab):
    code = """
        update(loss_of())
        for state in (model.state_dict(), {"features": torch.ones(50, 3), "scores": torch.ones(1)}):
            open("file.pt", "w").close()
            for _ in ("over an empty file", "over the last save"):
                old = os.stat("file.pt")
                torch.save(obj=state, f="file.pt")
                print(os.stat("file.pt").st_ino != old.st_ino)
    """
    assert lab.ddp(code, n=1).expect("ok").out.split() == ["False", "True", "False", "False"]


@pytest.mark.parametrize(
    ("fail", "code"), [("os.kill(os.getpid(), 9)", 137), ("raise KeyError", 1)], ids=["killed", "raises"]
)
def test_a_save_that_is_cut_short_leaves_the_file_before_it(lab, fail, code):
    job = lab.ddp(CUT_SAVE.format(fail=fail), n=1)
    job.expect("crash", [0], "has left that file whole", "checkpoint is", "/last.pt", code=code)
    assert (lab.folder / "last.pt").read_bytes() == (lab.folder / "good").read_bytes()
    assert "incomplete" not in job.screen and not list(lab.folder.glob("*ddplaunch*"))


def test_a_cut_save_that_had_to_write_in_place_is_called_incomplete(lab):
    code = CUT_SAVE.format(fail="os.kill(os.getpid(), 9)").replace("cp last.pt good", "ln last.pt twin")
    job = lab.ddp(code, n=1).expect("crash", [0], "/last.pt may be incomplete", code=137)
    assert "whole" not in job.screen


def test_when_all_our_processes_are_killed_no_partial_file_is_left(lab):
    job = lab.ddp(CUT_SAVE.format(fail="ready(); time.sleep(1000)"), n=1)
    lab.await_ready(1)
    for process in lab.processes():
        process.send_signal(signal.SIGSTOP)
    lab.kill_all()
    job.wait(), until(lambda: not lab.processes())
    assert (lab.folder / "last.pt").read_bytes() == (lab.folder / "good").read_bytes()
    assert [path.name for path in lab.folder.glob("*last*")] == ["last.pt"]


def test_a_folder_given_to_torch_save_by_mistake_is_not_called_incomplete(lab):
    job = lab.ddp("update(loss_of()), os.mkdir('out'), torch.save(model.state_dict(), 'out')", n=1)
    assert "incomplete" not in job.expect("crash", [0], code=1).err


def test_a_cut_save_to_a_new_name_is_named_and_stays(lab):
    code = """
        import resource
        update(loss_of())
        torch.save(model.state_dict(), "step1.pt")
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
        update(loss_of())
        torch.save([model.state_dict(), torch.ones(10**5)], "step2.pt")
    """
    lab.ddp(code, n=1).expect("crash", [0], "/step2.pt is incomplete", "/step1.pt, saved after 1 step", code=1)
    assert (lab.folder / "step2.pt").exists()


@pytest.mark.parametrize(
    ("save", "name"),
    [
        ("torch.save(state, 'last.pt')", "last.pt"),
        ("torch.save(state, 'new'); os.replace('new', 'last.pt')", "last.pt"),
        ("os.mkdir('new'); torch.save(state, 'new/model.pt'); os.rename('new', 'step-1')", "step-1/model.pt"),
    ],
    ids=["in place", "renamed", "its folder renamed"],
)
def test_an_interrupt_names_the_last_checkpoint(lab, save, name):
    job = lab.ddp(f"update(loss_of()); state = model.state_dict(); {save}; ready(); time.sleep(1000)", n=1)
    lab.await_ready(1)
    job.process.terminate()
    job.expect("interrupted", None, f"The last good checkpoint is {lab.folder}/{name}, saved after 1 step", code=143)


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
@pytest.mark.parametrize(
    ("path", "is_local"),
    [("/runs/last.pt", True), ("/my share/a/last.pt", False), ("/my shared/last.pt", True), ("/mnt/last.pt", False)],
)
def test_only_a_local_file_system_gets_an_atomic_save(path, is_local):
    table = "/dev/a / ext4 rw\nhost:/x /my\\040share nfs4 rw\n/dev/b /mnt xfs rw\nhost:/y /mnt lustre rw\n"
    assert atomic.is_local(path, table) == is_local and not atomic.is_local(path, "")


@pytest.mark.fast
@pytest.mark.parametrize("refused", ["nothing", "unnamed files", "the rename"])
@pytest.mark.parametrize("is_committed", [True, False])
def test_a_replacement_leaves_one_whole_file(tmp_path, tmp_path_factory, monkeypatch, refused, is_committed):
    def refuse(*_):
        raise PermissionError

    (tmp_path / "last.pt").write_text("old")
    if refused == "unnamed files":
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)
    elif refused == "the rename":
        monkeypatch.setattr(os, "replace", refuse)
    with contextlib.ExitStack() as cleanup:
        replacement = atomic.Replacement(str(tmp_path / "last.pt"), str(tmp_path_factory.mktemp("scratch")), cleanup)
        with open(replacement.alias, "w") as file:
            file.write("new")
        assert (tmp_path / "last.pt").read_text() == "old"
        if is_committed:
            replacement.commit()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"last.pt": "new" if is_committed else "old"}
