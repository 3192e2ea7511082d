import signal
import sys
import zipfile

import pytest
from harness import PLAIN
from terminal import Terminal

SAVERS = {
    "torch": ("", "torch.save(state, 'last')"),
    "rename": ("", "torch.save(state, 'new'); os.replace('new', 'last')"),
    "buffer": ("import io", "held = io.BytesIO(); torch.save(state, held); open('last', 'wb').write(held.getvalue())"),
    "open file": ("", "file = open('last', 'wb'); torch.save(state, file); file.close()"),
    "pathlib": ("import pathlib", "file = pathlib.Path('last').open('wb'); torch.save(state, file); file.close()"),
    "rotation": ("", "torch.save(state, 'new'); step and os.remove('last'); os.rename('new', 'last')"),
    "safetensors": ("from safetensors.torch import save_file", "save_file(state, 'last')"),
    "distributed": ("import torch.distributed.checkpoint as dcp", "dcp.save(state, checkpoint_id='last')"),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_nan_weights_never_replace_a_checkpoint(lab, saver):
    imports, save = SAVERS[saver]
    job = lab.ddp(
        f"""
        {imports}
        for step in range(10**9):
            loss = loss_of()
            update(loss + (loss * 0).sqrt() if step == 2 else loss)
            state = model.state_dict()
            {save}
            os.system("rm -rf good; cp -r last good") if step == 1 else None
    """,
        n=1,
    )
    job.expect("nan", [0], "was kept as it was")
    assert lab.run("-r", "good", "last", launcher=["diff"]).code == 0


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
    assert "was kept as it was" in " ".join(job.err.split())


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
    job.expect("nan", [0], "was kept as it was")
    assert (lab.folder / "last").read_bytes() == (lab.folder / "good").read_bytes()


def test_what_is_saved_counts_and_a_dump_to_a_new_file_is_written(lab):
    code = """
        best = {name: value.clone() for name, value in model.state_dict().items()}
        for scale in (1, torch.nan):
            update(loss_of(scale))
            torch.save(best | {"loss": loss_of(scale)}, "best")
            with open("opened", "wb") as file:
                torch.save(best, file)
        torch.save(model.state_dict(), "first")
        os.system("mv first dump")  # as from an earlier run
        torch.save(model.state_dict(), "dump")
        assert torch.load("opened")["module.weight"].equal(best["module.weight"])
    """
    assert "its script ended with them: weight, bias" in " ".join(lab.ddp(code, n=1).expect("ok").err.split())
    assert lab.run("-c", "import zipfile; assert not zipfile.ZipFile('dump').testzip()", launcher=["python"]).code == 0


@pytest.mark.parametrize("saver", ["rename", "distributed"])
def test_a_write_under_way_finishes(lab, saver):
    imports, save = SAVERS[saver]
    job = lab.ddp(f"""
        {imports}
        class Slow:
            def __reduce__(self):
                open("ready0", "w").close()
                time.sleep(1.5)
                return int, ()
        state = {{"slow": Slow()}}
        if RANK == 0 or "dcp" in globals():
            {save}
        time.sleep(1000)
    """)
    lab.await_ready(1)
    job.process.terminate()
    job.expect("interrupted", code=143)
    assert (lab.folder / ("last/.metadata" if saver == "distributed" else "last")).exists()


@pytest.mark.parametrize("call", ["save()", "multiprocessing.Process(target=save).start()"])
def test_a_write_that_the_probe_does_not_see_finishes(lab, call):
    job = lab.plain(
        f"""
        import multiprocessing
        def save():
            with open("last.pkl", "w") as file:
                ready()
                time.sleep(1.5)
                file.write("whole")
        if __name__ == "__main__":
            log = open("kept_open.bin", "ab")
            {call}
            time.sleep(1000)
    """,
        n=1,
    )
    lab.await_ready(1)
    job.process.terminate()
    assert "last.pkl is written" in job.expect("interrupted", code=143).err and lab.read("last.pkl") == "whole"


def test_a_rank_can_save_in_its_sigterm_handler_with_its_peers(lab):
    job = lab.ddp("""
        signal.signal(signal.SIGTERM, lambda *_: (dist.barrier(), torch.save(1, f"saved{RANK}"), sys.exit(0)))
        ready()
        time.sleep(1000)
    """)
    lab.await_ready()
    job.process.terminate()
    job.expect("interrupted", code=143)
    assert len(list(lab.folder.glob("saved?"))) == 2


# The default of 30 s, made short. It is the default that may be outwaited, and not a limit that the user has set.
SHORT_DEFAULT = [
    sys.executable,
    "-c",
    "from ddplaunch.job.spec import JobSpec; JobSpec.shutdown_timeout = 1.0; from ddplaunch.cli.main import main; main()",
]
SLOW_SAVE = """
    def save(name="last.pt", grows=True):
        with open(name, "wb", buffering=0) as file:
            ready()
            for _ in range(30):
                file.write(b"x" * grows)
                time.sleep(0.1)
            file.write(b"whole")
"""


def test_torch_save_is_waited_for_while_its_file_grows(lab):
    code = """
        import io, torch
        class SlowDisk(io.FileIO):
            def write(self, data):
                ready()
                time.sleep(0.05)
                return super().write(data)
        with SlowDisk("last", "w") as file:
            torch.save([torch.ones(9) for _ in range(15)], file)
        time.sleep(1000)
    """
    job = lab.plain(code, n=1, launcher=SHORT_DEFAULT)
    lab.await_ready(1)
    job.process.send_signal(signal.SIGINT)
    assert "/last is written; a second Ctrl-C will break it" in job.expect("interrupted", code=130).err
    assert zipfile.ZipFile(lab.folder / "last").testzip() is None and not job.report["warnings"]


@pytest.mark.parametrize(
    ("code", "flags", "is_whole"),
    [
        ("save()", [], True),
        ("signal.signal(signal.SIGINT, lambda *_: (save(), sys.exit())); ready()", [], True),
        (
            "import ddplaunch; signal.signal(signal.SIGINT, lambda *_: (time.sleep(0.4), save(), sys.exit())); save('a.pt'); ddplaunch.beat()",
            [],
            True,
        ),
        ("save('first.pt'); save()", [], True),
        ("signal.signal(signal.SIGINT, signal.SIG_IGN); save()", ["--shutdown-timeout", 1], False),
        ("signal.signal(signal.SIGINT, signal.SIG_IGN); save(grows=False)", [], False),
    ],
    ids=["under way", "in a handler", "in a handler after a long one", "a second file", "the user's limit", "stuck"],
)
def test_how_long_a_save_is_waited_for(lab, code, flags, is_whole):
    job = lab.plain(f"{SLOW_SAVE}    {code}; time.sleep(1000)", *flags, n=1, launcher=SHORT_DEFAULT)
    lab.await_ready(1)
    job.process.send_signal(signal.SIGINT)
    job.expect("interrupted", code=130)
    assert lab.read("last.pt").endswith("whole") == is_whole
    assert ("last.pt is incomplete: it was still being written when --shutdown-timeout" in job.screen) == (not is_whole)


def test_a_script_that_ignores_the_signal_and_keeps_saving_is_ended(lab):
    code = """
        import ddplaunch
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for step in range(10**9):
            ddplaunch.beat()
            with open(f"{step}.pt", "wb", buffering=0) as file:
                file.write(b"x")
                ready()
                time.sleep(0.3)
    """
    job = lab.plain(code, n=1, launcher=SHORT_DEFAULT)
    lab.await_ready(1)
    job.process.terminate()
    job.expect("interrupted", code=143)


def test_after_ctrl_c_has_ended_tee_our_words_reach_the_terminal(lab):
    lab.write(f"{SLOW_SAVE}    save()", preamble=PLAIN)
    shell = ["bash", "-c", "trap : INT; ddplaunch train.py 2>&1 | tee log"]
    job = Terminal(lab, [], columns=200, launcher=shell)
    lab.await_ready(1)
    job.type("\x03")
    job.see("last.pt is written; a second Ctrl-C will break it")
    job.wait().see("ddplaunch: interrupted after")
    assert lab.read("last.pt").endswith("whole")
