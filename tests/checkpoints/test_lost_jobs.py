"""A lost job is stopped before it harms a checkpoint, and one that may be a sweep gets a copy."""

import os
import sys

import pytest
import torch
from harness import DDP, ROOT, until

SAVERS = {
    "torch": "torch.save(state, 'last')",
    "rename": "torch.save(state, 'new'); os.replace('new', 'last')",
    "temporary": "f = NamedTemporaryFile(dir='.', delete=False); torch.save(state, f); os.replace(f.name, 'last')",
    "open file": "file = open('last', 'wb'); torch.save(state, file); file.close()",
    "safetensors": "save_file(state, 'last')",
    "distributed": "dcp.save(state, checkpoint_id='last')",
    "async_save": "dcp.async_save(state, checkpoint_id='last').result()",
    "buffer": "held = io.BytesIO(); torch.save(state, held); pathlib.Path('last').write_bytes(held.getvalue())",
    "pickle": "file = open('last', 'wb'); pickle.dump(state, file); file.close()",
    "numpy": "file = open('new', 'wb'); numpy.savez(file, **state); file.close(); shutil.copy('new', 'last')",
    "backup first": "step and os.rename('last', 'before'); torch.save(state, 'last')",
    "deleted first": "step and os.remove('last'); torch.save(state, 'last')",
    "cp": "torch.save(state, 'new'); subprocess.run(['cp', 'new', 'last'])",
    "gzip": "file = gzip.open('last', 'wb'); torch.save(state, file); file.close()",
    "TorchScript": "torch.jit.script(model.module).save('last')",
    "folder": "shutil.rmtree('last', True); os.mkdir('last'); torch.save(state, 'last/model.pt')",
}
# These show their tensors to a hook before they touch a file, and so are safe even under a finite loss.
HOOKED_FIRST = ("torch", "rename", "temporary", "safetensors", "distributed", "async_save", "buffer", "TorchScript")
IMPORTS = """
import gzip, io, json, numpy, pathlib, pickle, shutil, subprocess
import torch.distributed.checkpoint as dcp
from tempfile import NamedTemporaryFile
from safetensors.torch import save_file
ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
"""


def is_finite(path):
    return all(tensor.isfinite().all() for tensor in torch.load(path).values())


def in_attempts(lab, code, attempts, n=1):
    flags = ["--nproc", n, "--max-restarts", attempts - 1, "--restart-on-nan"]
    return lab.start(*flags, lab.write(code, preamble=DDP + IMPORTS), env={"TMPDIR": str(lab.folder)})


@pytest.mark.parametrize(
    ("ruin", "names"), [("loss * torch.nan", SAVERS), ("loss + (loss * 0).sqrt()", HOOKED_FIRST)], ids=["loss", "grad"]
)
def test_nan_weights_never_replace_a_checkpoint(lab, ruin, names):
    code = f"""
        os.mkdir(str(ATTEMPT)), os.chdir(str(ATTEMPT))
        for step in range(10**9):
            loss = loss_of()
            update({ruin} if step == 2 else loss)
            state = model.state_dict()
            exec(compile({[SAVERS[name] for name in names]}[ATTEMPT], __file__, 'exec'))
            step == 1 and os.system("cp -r last good")
    """
    job = in_attempts(lab, code, len(names)).expect("nan", [0])
    for number, (name, attempt) in enumerate(zip(names, job.report["attempts"], strict=True)):
        assert "stopped_before_write" in attempt["verdict"]["facts"], name
        assert lab.run("-r", f"{number}/good", f"{number}/last", launcher=["diff"]).code == 0, name
    assert not list(lab.folder.glob("[0-9]*/*nan-*"))


def test_jobs_that_are_ruined_or_killed_at_random_moments(lab):
    script, tests = ROOT / "scripts/ruin/main.py", ROOT / "tests"
    flags = ["--rounds", 6, "--savers", "in_place", "temporary", "rotated", "distributed_rotated"]
    job = lab.run(script, *flags, launcher=[sys.executable], env={"PYTHONPATH": f"{tests}:{ROOT}"})
    assert job.code == 0 and "ddplaunch: 6 of 6 rounds" in job.out, job.out + job.err


def test_a_restart_resumes_from_the_good_folder_in_each_trainers_layout(lab):
    code = """
        layouts = [
            "checkpoint-{0}/model.pt", "checkpoint-{0}/global_step{0}/rank{1}.pt", "iter_{0}/mp_rank_0{1}/model.pt"
        ]
        if ATTEMPT and not RANK:
            print(sorted(os.listdir(f"out{ATTEMPT - 1}")), open(f"out{ATTEMPT - 1}/latest").read())
        for step in range(1, 10**9 if ATTEMPT < 3 else 0):
            update(loss_of(torch.nan if (RANK, step) == (1, 3) else 1))
            if step in (2, 5):
                path = f"out{ATTEMPT}/" + layouts[ATTEMPT].format(step, RANK)
                os.makedirs(os.path.dirname(path), exist_ok=True)
                (ATTEMPT or not RANK) and torch.save(model.state_dict(), path)
                dist.barrier()
                RANK or pathlib.Path(f"out{ATTEMPT}/latest").write_text(str(step))
    """
    job = in_attempts(lab, code, 4, n=2).expect("ok")
    folders = ("checkpoint-", "checkpoint-", "iter_")
    assert job.out.splitlines() == [f"{[f'{name}2', 'latest', f'nan-{name}5.incomplete']} 2" for name in folders]


def test_a_restart_waits_for_a_slow_rename_of_the_unfinished_folder(lab):
    launcher = """if True:
        import os, time
        from ddplaunch.cli.main import main
        from ddplaunch.runtime import checkpoints
        def slowly(source, target, rename=os.rename):
            while str(target).endswith(".incomplete") and not os.path.exists("go"):
                time.sleep(0.01)
            rename(source, target)
        checkpoints._LONGEST_LOOK, os.rename = 0.5, slowly
        main()
    """
    code = """
        if os.path.exists("out"):
            print(sorted(os.listdir("out"))), sys.exit()
        for step in range(10**9):
            update(loss_of(torch.nan if step == 1 else 1))
            os.makedirs(f"out/step-{step}"), torch.save(model.state_dict(), f"out/step-{step}/model.pt")
    """
    job = lab.ddp(code, "--max-restarts", 1, "--restart-on-nan", n=1, launcher=[sys.executable, "-c", launcher])
    until(lambda: "the restart waits" in job.err)
    (lab.folder / "go").touch()
    assert job.expect("ok").out.splitlines() == [str(["nan-step-1.incomplete", "step-0"])]


def test_a_resume_is_not_compared_with_what_was_saved_beside_ruined_weights(lab):
    code = """
        optimizer = torch.optim.Adam(model.parameters())
        if ATTEMPT:
            state = torch.load("last.pt")
            model.load_state_dict(state[0]), optimizer.load_state_dict(state[1])
        for step in range(4):
            update(loss_of(torch.nan if (ATTEMPT, step) == (0, 3) else 1))
            torch.save(step, f"step{ATTEMPT}{step}")
            torch.save([model.state_dict(), optimizer.state_dict()], "last.pt")
    """
    assert not in_attempts(lab, code, 2).expect("ok").report["warnings"]


def test_a_folder_that_we_did_not_see_made_is_named_and_stays(lab):
    code = """
        for step in range(10**9):
            loss = loss_of()
            update(loss + (loss * 0).sqrt() if step == 2 else loss)
            os.mkdir(f"step-{step}"), torch.save(model.state_dict(), f"step-{step}/model.pt")
    """
    lab.ddp(code, n=1).expect("nan", [0], "/step-2 is left unfinished", "/step-1/model.pt, saved after 2 steps")
    assert (lab.folder / "step-2").is_dir()


def test_a_finite_snapshot_and_a_dump_are_written(lab):
    code = """
        best = {name: value.clone() for name, value in model.state_dict().items()}
        for scale in (1, torch.nan):
            update(loss_of(scale))
            torch.save(best | {"loss": loss_of(scale)}, "new"), os.replace("new", "best")
        torch.save(model.state_dict(), "dump")
    """
    job = lab.ddp(code, n=1).expect("nan", [0], f"a resume might pick it: {lab.folder}/dump", "/best, saved after 2")
    assert "stopped_before_write" not in job.verdict["facts"] and not is_finite(lab.folder / "dump")


def test_a_handler_and_a_finally_that_save_do_no_harm_and_hold_nothing_up(lab):
    code = """
        def save(*_):
            torch.save(model.state_dict(), "last.pt")
        signal.signal(signal.SIGTERM, lambda *_: (os.remove("last.pt"), save()))
        try:
            for step in range(10**9):
                update(loss_of(torch.nan if step == 2 else 1)), save()
        finally:
            save()
    """
    job = lab.ddp(code, n=1).expect("nan", [0])
    assert is_finite(lab.folder / "last.pt") and not job.report["warnings"]


def test_a_handler_that_calls_a_collective_does_not_hold_the_stop_up(lab):
    code = """
        signal.signal(signal.SIGTERM, lambda *_: dist.broadcast(torch.ones(1), 0))
        for step in range(10**9):
            update(loss_of(torch.nan if step == 2 else 1))
            RANK or torch.save(model.state_dict(), "last.pt")
            dist.barrier()
    """
    lab.ddp(code, "--shutdown-timeout", "1h").expect("nan", None, "before it saved them")


def test_a_forked_worker_is_stopped_too(lab):
    lab.write("""
        import torch, torch.distributed as dist
        def work(rank):
            dist.init_process_group("gloo", "file://" + __file__ + ".store", rank=rank, world_size=2)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for step in range(10**9):
                (model(torch.ones(2)).sum() * (torch.nan if step == 2 else 1)).backward()
                optimizer.step()
                rank or torch.save(model.state_dict(), "last")
        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """)
    lab.start("--nproc", 1, "train.py").expect("nan", None, "before it saved them")
    assert is_finite(lab.folder / "last")


@pytest.mark.parametrize("is_distributed", [True, False], ids=["one save", "a file for each rank"])
def test_shards_of_which_one_is_ruined_are_never_of_different_steps(lab, is_distributed):
    code = f"""
        model = nn.Linear(4, 1)  # as a pipeline's stage
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(4):
            update(loss_of(torch.nan if (RANK, step) == (1, 3) else 1))
            dist.all_reduce(torch.ones(1))
            state = {{f"{{name}}{{RANK}}": value for name, value in model.state_dict().items()}}
            if {is_distributed}:
                dcp.save(state, checkpoint_id="last")
                step == 2 and not RANK and os.system("cp -r last good")
            else:
                torch.save(state | {{"step": torch.tensor(step)}}, f"shard{{RANK}}")
        dist.barrier()
    """
    job = in_attempts(lab, code, 1, n=2).wait()
    if is_distributed:
        assert not job.expect("nan", [1], "/last, saved after 3 steps").report["warnings"]
        assert lab.run("-r", "good", "last", launcher=["diff"]).code == 0
    else:
        assert [torch.load(lab.folder / f"shard{rank}")["step"] for rank in range(2)] == [3, 3]
        assert is_finite(lab.folder / "before-nan-shard1.kept")


def test_the_only_saver_of_a_model_without_a_wrapper_is_stopped(lab):
    code = """
        from _ddplaunch.protocol.counters import IS_ONLY_SAVER
        from _ddplaunch.rank.bootstrap import probe
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(10**9):
            while (RANK, step) == (0, 3) and not probe.connection.page.values[IS_ONLY_SAVER]:
                time.sleep(0.01)
            dist.all_reduce(torch.ones(1))
            RANK or update(loss_of(torch.nan if step == 3 else 1))
            RANK or torch.save(model.state_dict(), "last.pt")
    """
    lab.ddp(code).expect("nan", [0], "before it saved them")
    assert is_finite(lab.folder / "last.pt") and not list(lab.folder.glob("before-nan-*"))


def test_a_second_stage_that_is_lost_goes_on_with_a_copy_and_the_headline_says_so(lab):
    code = """
        update(loss_of()), model.load_state_dict(model.state_dict())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        for step in range(8):
            update(loss_of(torch.nan if step == 3 else 1))
            torch.save(model.state_dict(), "last.pt")
            step == 2 and os.system("cp last.pt good")
    """
    job = lab.ddp(code, n=1).expect("ok", [], "but rank 0's weights turned NaN", "kept as", "before-nan-last.pt.kept")
    assert job.verdict["facts"]["non_finite_files"]["paths"] == [str(lab.folder / "last.pt")]
    assert (lab.folder / "before-nan-last.pt.kept").read_bytes() == (lab.folder / "good").read_bytes(), job.err
    assert sorted(name for name in os.listdir(lab.folder) if "last" in name) == ["before-nan-last.pt.kept", "last.pt"]


def test_a_second_lost_trial_does_not_cost_the_copy(lab):
    code = """
        for rate in (0.01, 1e30, 1e30):
            model = nn.Linear(4, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for step in range(12):
                update(loss_of(rate if step > 5 else 1))
            torch.save(model.state_dict(), "last.pt")
    """
    lab.ddp(code, n=1).expect("ok")
    assert [is_finite(path) for path in lab.folder.glob("before-nan-*")] == [True]


def test_infinity_that_the_script_puts_into_its_weights_is_saved(lab):
    code = """
        for step in range(3):
            update(loss_of())
            model.module.bias.data[0] = -torch.inf if step == 2 else 0
            RANK or torch.save(model.state_dict(), "last.pt")
    """
    lab.ddp(code).expect("ok")
    assert not is_finite(lab.folder / "last.pt")


def test_a_figure_for_the_loss_says_what_it_leaves_out(lab):
    code = """
        for rate in (0.01, 1e30, 0.01):
            model = nn.Linear(4, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=rate)
            for _ in range(12):
                update(loss_of())
    """
    lab.ddp(code, n=1).expect("ok", [], "; loss ", "NaN losses left out")
