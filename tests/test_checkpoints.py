import pytest

SAVERS = {
    "torch": ("", "torch.save(state, 'last')"),
    "rename": ("", "torch.save(state, 'new'); os.replace('new', 'last')"),
    "buffer": ("import io", "held = io.BytesIO(); torch.save(state, held); open('last', 'wb').write(held.getvalue())"),
    "opened by a library": ("", "file = open('last', 'w' + 'b'); torch.save(state, file); file.close()"),
    "rotation": ("", "torch.save(state, 'new'); step and os.remove('last'); os.rename('new', 'last')"),
    "pickle": ("import pickle", "file = open('last', 'wb'); pickle.dump(state, file); file.close()"),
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
            torch.save(model.state_dict(), "last")
            shutil.copy("last", "good")
            (model(torch.ones(2)).sum() * 0).sqrt().backward()
            optimizer.step()
            saving.save(model.state_dict())
        torch.multiprocessing.start_processes(work, start_method="fork")
    """)
    job = lab.start("--nproc", 1, "train.py").expect("nan", [0])
    assert (lab.folder / "last").read_bytes() == (lab.folder / "good").read_bytes()
    assert "was kept as it was" in " ".join(job.err.split())


def test_a_resumed_runs_first_save_spares_the_checkpoint_that_it_would_open(lab):
    job = lab.ddp("""
        if RANK == 0:
            torch.save(model.state_dict(), "last")
            os.system("cp last good")
        update(loss_of(torch.nan if RANK == 1 else 1))
        if RANK == 0:
            with open("last", "wb") as file:
                torch.save(model.state_dict(), file)
        time.sleep(1000)
    """)
    job.expect("nan", [1], "was kept as it was")
    assert (lab.folder / "last").read_bytes() == (lab.folder / "good").read_bytes()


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


def test_a_dump_of_nan_weights_to_a_new_file_is_written(lab):
    lab.ddp("update(loss_of(torch.nan)); torch.save(model.state_dict(), 'dump')", n=1).expect("nan", [0])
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
