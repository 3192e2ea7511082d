"""A save grows with its own files, and not with its process's logs."""

import os
import signal

import pytest
from test_stop_waits import SHORT_DEFAULT

from ddplaunch.runtime.stopping.save_growth import SaveGrowth, SavingProcess

MEGABYTE = bytes(1 << 20)


@pytest.mark.fast
@pytest.mark.parametrize(
    ("target", "existing", "written", "grows"),
    [
        ("last.pt", "", "last.pt", True),
        ("last.pt", "last.pt", "metrics.log", False),
        ("last.pt", "last.pt", "last.pt.log", False),
        ("last.pt", "last.pt", "metrics", False),
        ("last.pt", "last.pt", "another_threads", True),
        ("model.safetensors", "model.safetensors", ".tmpA1b2C3", True),
        ("model.safetensors", "model.safetensors", "elsewhere/.tmpA1b2C3", False),
        ("model.safetensors", "", "metrics.jsonl", False),
        ("step", "step/__0_0.distcp", "step/__1_0.distcp", True),
        ("step", "step/__0_0.distcp", "step/.metadata.tmp", True),
        ("step", "step/__0_0.distcp", "step/heartbeat", False),
        ("", "", "archive.zip", True),
        ("", "", "metrics.log", False),
    ],
)
def test_what_counts_as_growth(tmp_path, target, existing, written, grows):
    for name in filter(None, [existing, written]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    growth, saved = SaveGrowth(), [str(tmp_path / "another_threads")]
    writer = SavingProcess(os.getpid(), target and str(tmp_path / target), printed=0)
    with open(tmp_path / written, "wb", buffering=0) as file:
        before = growth.measure(writer, saved)
        file.write(MEGABYTE)
        assert (growth.measure(writer, saved) != before) == grows


@pytest.mark.fast
def test_a_file_that_has_its_final_size_grows_as_it_is_filled(tmp_path):
    growth, writer = SaveGrowth(), SavingProcess(os.getpid(), str(tmp_path / "model.safetensors"), printed=0)
    with open(tmp_path / ".tmpA1b2C3", "wb", buffering=0) as file:
        file.truncate(2 * len(MEGABYTE))
        before = growth.measure(writer, [])
        file.write(MEGABYTE)
        assert growth.measure(writer, []) != before


def test_a_stuck_save_is_ended_while_a_thread_writes_a_log(lab):
    code = """
        import threading, torch
        def log():
            with open("metrics", "w") as file:
                while True:
                    print("x" * 8000, file=file, flush=True)
                    time.sleep(0.02)
        class Stuck:
            def __reduce__(self):
                ready()
                threading.Event().wait()
        threading.Thread(target=log, daemon=True).start()
        torch.save(Stuck(), "last.pt")
    """
    job = lab.plain(code, n=1, launcher=SHORT_DEFAULT)
    lab.await_ready(1)
    job.process.send_signal(signal.SIGTERM)
    job.expect("interrupted", code=143)
