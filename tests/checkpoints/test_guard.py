"""The guard in the test's own process, under random file operations."""

import contextlib
import math
import os
import random
import shutil
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from in_process import InProcess

from ddplaunch.checkpoints import formats, guard
from ddplaunch.checkpoints.records import FolderMadeAfterNan, Saved
from ddplaunch.nan.writes import Writes

NAMES = ["last.pt", "best", "notes.txt", "a/model.pt", "a/log.txt", "b/model.pt"]
CHECKPOINT = b"\x80\x02ctorch\n"
listeners = []
sys.addaudithook(lambda *event: listeners and listeners[0](*event))


class Stopped(BaseException):
    pass


@pytest.fixture
def ruined(monkeypatch):
    """Makes a rank whose weights are NaN, and whose audit hook hears events only while the test wants it to."""

    def stop(*_, **__):
        raise Stopped

    def make(on_nan):
        rank, weight, hooks = InProcess(on_nan=on_nan), torch.nn.Parameter(torch.ones(2, 2)), []
        monkeypatch.setattr(sys, "addaudithook", hooks.append)
        monkeypatch.setattr(Writes, "stop", stop)
        monkeypatch.setenv("WORLD_SIZE", "1")
        rank.parts.nan.on_non_finite.append(rank.parts.saves.file_events.listen)
        rank.held = optimizer = rank.optimizer(torch.optim.SGD([weight], lr=1))
        for scale in (1, math.nan):
            assert not hooks
            rank.backward(weight.sum() * scale), rank.step(optimizer)
        (rank.hook,) = hooks
        return rank

    return make


@contextlib.contextmanager
def watched_by(rank):
    listeners.append(rank.hook)
    try:
        yield
    finally:
        listeners.clear()


def by_temporary_file(path, data):
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(data)
    os.replace(file.name, path)


def emptied_and_removed(folder):
    for name in NAMES:
        if (folder.parent / name).parent == folder:
            (folder.parent / name).unlink(missing_ok=True)
    folder.rmdir()


def operate(chance, root):
    path, other, folder = root / chance.choice(NAMES), root / chance.choice(NAMES), root / chance.choice("ab")
    data = chance.choice([CHECKPOINT, b"text"]) + b"new" + chance.randbytes(8)
    operations = [
        lambda: path.write_bytes(data),
        lambda: by_temporary_file(path, data),
        lambda: tempfile.NamedTemporaryFile(dir=root).close(),
        lambda: os.replace(path, other),
        lambda: shutil.copyfile(path, other),
        lambda: path.unlink(),
        lambda: path.read_bytes(),
        lambda: folder.mkdir(),
        lambda: shutil.rmtree(folder),
        lambda: emptied_and_removed(folder),
    ]
    try:
        chance.choice(operations)()
    except OSError as error:
        return type(error)


def project(root):
    for name in NAMES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes((b"text" if name.endswith(".txt") else CHECKPOINT) + name.encode())
    return root


def contents(root):
    return {str(path.relative_to(root)): path.is_file() and path.read_bytes() for path in root.rglob("*")}


@pytest.mark.parametrize("seed", range(40))
def test_in_a_job_that_goes_on_no_path_moves_that_the_script_did_not_move(tmp_path, ruined, seed):
    ours, theirs = project(tmp_path / "ours"), project(tmp_path / "theirs")
    expected = [operate(chance, theirs) for chance in [random.Random(seed)] * 40]
    with watched_by(ruined("warn")):
        assert [operate(chance, ours) for chance in [random.Random(seed)] * 40] == expected
    assert {name: data for name, data in contents(ours).items() if "before-nan-" not in name} == contents(theirs)
    copies = [data for name, data in contents(ours).items() if Path(name).name.startswith("before-nan-") and data]
    assert not [data for data in copies if b"new" in data]


@pytest.mark.parametrize("seed", range(40))
def test_a_lost_job_harms_no_checkpoint_whatever_it_tries(tmp_path, ruined, seed):
    chance, before = random.Random(seed), contents(project(tmp_path))
    with watched_by(ruined("stop")):
        for _ in range(40):
            with contextlib.suppress(Stopped):
                operate(chance, tmp_path)
    good = {name: data for name, data in before.items() if data and data.startswith(CHECKPOINT)}
    assert good.items() <= contents(tmp_path).items() and not list(tmp_path.rglob("*nan-*"))


def test_the_cost_is_linear_in_the_files(tmp_path, ruined):
    def calls_for(count):
        paths, calls = [tmp_path / f"{count}-{number}.pt" for number in range(count)], []
        for path in paths:
            path.write_bytes(CHECKPOINT)
        with watched_by(ruined("warn")):
            sys.setprofile(lambda *_: calls.append(None))
            try:
                for act in (lambda path: path.write_bytes(CHECKPOINT), Path.unlink):
                    list(map(act, paths))
            finally:
                sys.setprofile(None)
        return len(calls)

    assert calls_for(800) < 4.2 * calls_for(200)
    assert len(list(tmp_path.glob("before-nan-800*"))) == guard._MOST_COPIES


def test_a_saving_thread_is_never_stopped_and_leaves_a_copy(tmp_path, ruined):
    rank, path = ruined("stop"), project(tmp_path) / "last.pt"
    saves, state = rank.parts.saves, {"weight": torch.full([2, 2], math.nan)}
    thread = threading.Thread(target=lambda: (saves.torch_save_begins(state, path), saves.ends()))
    thread.start(), thread.join()
    assert [message.content for message in rank.sent if isinstance(message, Saved)] == ["non_finite"]
    assert (tmp_path / "before-nan-last.pt.kept").exists()
    with pytest.raises(Stopped):
        saves.torch_save_begins(state, tmp_path / "best")


def test_a_checkpoint_is_told_by_its_bytes(tmp_path):
    import gzip
    import pickle

    import numpy
    from safetensors.torch import save_file

    state = {"weight": torch.ones(2)}
    torch.save(state, tmp_path / "zip"), torch.save(state, tmp_path / "old", _use_new_zipfile_serialization=False)
    (
        save_file(state, tmp_path / "safe"),
        numpy.save(tmp_path / "one", state["weight"]),
        numpy.savez(tmp_path / "many", **state),
    )
    (tmp_path / "packed").write_bytes(gzip.compress(pickle.dumps(state)))
    assert all(formats.is_checkpoint(str(path)) for path in (tmp_path, *tmp_path.iterdir()))
    (tmp_path / "text.pt").write_text('{"a": [ {"b": 1}]}'), os.mkfifo(tmp_path / "pipe")
    assert not any(formats.is_checkpoint(str(tmp_path / name)) for name in ("text.pt", "pipe", "missing"))


@pytest.mark.parametrize("first", ["remove", "mkdir"])
@pytest.mark.parametrize("is_harmless", [False, True])
def test_a_nan_loss_that_arrives_after_its_update_guards_the_next_operation(tmp_path, monkeypatch, first, is_harmless):
    def stop(*_, **__):
        raise Stopped

    rank, weight, hooks, late = InProcess(), torch.nn.Parameter(torch.ones(2, 2)), [], []
    monkeypatch.setattr(sys, "addaudithook", hooks.append)
    monkeypatch.setattr(Writes, "stop", stop)
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert rank.parts.saves
    optimizer, read = rank.optimizer(torch.optim.SGD([weight], lr=1)), rank.probe.gate.read
    rank.backward(weight.sum()), rank.step(optimizer)
    monkeypatch.setattr(rank.probe.gate, "read", lambda *arguments: late.append(arguments))  # as on a busy GPU
    rank.backward(weight.sum() + math.nan if is_harmless else weight.sum() * math.nan), rank.step(optimizer)
    for arguments in late:
        read(*arguments)
    (rank.hook,), sent = hooks, []
    monkeypatch.setattr(rank.probe.connection, "send", sent.append)
    (tmp_path / "last.pt").write_bytes(CHECKPOINT)
    with watched_by(rank), contextlib.suppress(Stopped):
        if first == "mkdir":
            os.mkdir(tmp_path / "new")
        os.remove(tmp_path / "last.pt")
    assert os.path.exists(tmp_path / "last.pt") != is_harmless and not list(tmp_path.glob("*nan-*"))
    assert any(isinstance(news, FolderMadeAfterNan) for news in sent) == (first == "mkdir" and not is_harmless)


def test_a_signal_handler_that_runs_while_the_guard_judges_is_watched_too(ruined, tmp_path, monkeypatch):
    rank, real_fate = ruined("stop"), Writes.fate
    for name in ("last.pt", "other.pt"):
        (tmp_path / name).write_bytes(CHECKPOINT)

    def interrupted_fate(writes):
        monkeypatch.setattr(Writes, "fate", real_fate)
        os.remove(tmp_path / "last.pt")
        return real_fate(writes)

    monkeypatch.setattr(Writes, "fate", interrupted_fate)
    with watched_by(rank), pytest.raises(Stopped):
        os.remove(tmp_path / "other.pt")
    assert sorted(os.listdir(tmp_path)) == ["last.pt", "other.pt"]
