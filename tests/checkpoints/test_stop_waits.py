"""A stop waits for a checkpoint that is being written."""

import signal
import sys
import zipfile

import pytest
from harness import PLAIN
from terminal import Terminal

SAVERS = {
    "rename": ("", "torch.save(state, 'new'); os.replace('new', 'last')"),
    "distributed": ("import torch.distributed.checkpoint as dcp", "dcp.save(state, checkpoint_id='last')"),
}


@pytest.mark.parametrize("saver", SAVERS)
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
    "from ddplaunch.job.spec import JobSpec; JobSpec.shutdown_timeout = 2.0; from ddplaunch.cli.main import main; main()",
]
SLOW_SAVE = """
    def save(name="last.pt", grows=True):
        with open(name, "wb", buffering=0) as file:
            ready()
            for _ in range(35 if grows else 10**9):
                file.write(b"x" * grows)
                os.utime(name)  # or a stuck file would soon be taken for one that is merely kept open
                time.sleep(0.1)
            file.write(b"whole")
"""


def test_torch_save_is_waited_for_while_its_file_grows(lab):
    code = """
        import io, torch
        class SlowDisk(io.FileIO):
            def write(self, data):
                ready()
                time.sleep(0.1)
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
