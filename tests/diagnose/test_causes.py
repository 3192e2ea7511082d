"""Faults whose symptom is on another rank, another line or in a later step than their cause."""

import sys

import pytest
from harness import needs_recorder

TWO_HEADS = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.box_head = nn.Linear(8, 8), nn.Linear(8, 8)
        def forward(self, has_boxes):
            features = self.trunk(torch.ones(2, 8))
            return (self.box_head(features) if has_boxes else features).sum()
"""
PICTURES = """
    import torch
    class Pictures(torch.utils.data.Dataset):
        def __len__(self):
            return 100
        def __getitem__(self, index):
            index += 1000
            if index == 1037:
                {fault}
            return torch.ones(2)
    data = torch.utils.data.Subset(Pictures(), list(range(30, 60)))
    list(torch.utils.data.DataLoader(data, 4, num_workers={workers}))
"""


@needs_recorder
def test_an_extra_barrier_that_paired_with_the_next_one(lab):
    job = lab.ddp("""
        dist.barrier() if RANK else None
        None if RANK else dist.barrier()
        for step in range(3):
            update(loss_of())
        if RANK == 0:
            dist.barrier()  # extra
        dist.barrier()
    """)
    job.expect("desync", [0], "Those calls paired up")
    assert job.verdict["where"] == lab.line("# extra")
    assert job.verdict["facts"]["diverged"]["steps"] == 3


@needs_recorder
def test_two_ranks_that_differ_from_the_start_are_both_shown(lab):
    job = lab.ddp("""
        for key in ["box", "mask", "pose"][RANK:]:
            dist.all_reduce(torch.ones(1))
        dist.barrier()
    """)
    job.expect("desync", [0, 1], "Neither a majority nor the earlier steps", lab.line("dist.all_reduce"))


@needs_recorder
def test_parameters_without_a_gradient_on_one_rank(lab):
    loop = """
    net = DDP(Net())
    for step in range(9):
        net((RANK, step) != (1, 5)).backward()
        dist.all_reduce(torch.ones(1))
    """
    job = lab.ddp(TWO_HEADS + loop).expect("desync", [1], "in step 5", "find_unused_parameters")
    assert job.verdict["facts"]["not_averaged"]["parameters"] == ["box_head.weight", "box_head.bias"]


@needs_recorder
@pytest.mark.parametrize("wrap", ["DDP", "shard"])
@pytest.mark.parametrize(
    ("instead", "words"),
    [("pass", "skipped a backward pass"), ("torch.zeros((), requires_grad=True).backward()", "averaged no gradients")],
)
def test_an_evaluation_is_not_blamed_for_the_backward_pass_before_it(lab, wrap, instead, words):
    job = lab.ddp(f"""
        from torch.distributed.fsdp import fully_shard
        def shard(net):
            return fully_shard(net, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)), reshard_after_forward=True)
        net = {wrap}(nn.BatchNorm1d(4))
        for step in range(12):
            loss = net(torch.rand(2, 4)).sum()
            if (RANK, step) == (1, 7):
                {instead}
            else:
                loss.backward()  # left out
            with torch.no_grad():
                for batch in range(2 * (step % 2)):
                    net(torch.rand(2, 4))
    """)
    job.expect("desync", [1], words, "in step 7")
    assert job.verdict["where"] == lab.line("# left out") and "without gradients" not in job.screen


@needs_recorder
def test_a_lone_evaluation_with_a_backward_pass_of_its_own_is_blamed(lab):
    job = lab.ddp("""
        net = DDP(nn.BatchNorm1d(4))
        for step in range(9):
            net(torch.rand(2, 4)).sum().backward()
            if (RANK, step) == (0, 4):
                picture = torch.rand(2, 4, requires_grad=True)
                net(picture).sum().backward(inputs=[picture])
                with torch.no_grad():
                    net(picture)  # alone
    """)
    assert job.expect("desync", [0], "without gradients").verdict["where"] == lab.line("# alone")


@needs_recorder
def test_a_rank_that_is_still_in_its_forward_pass_has_not_left_out_the_backward_pass(lab):
    job = lab.ddp("""
        from torch.distributed.fsdp import fully_shard
        class Net(nn.Sequential):
            def forward(self, x, is_short):
                x = self[0](x)
                x = x if is_short else self[1](x)
                return self[2](x)
        net, mesh = Net(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 12)), dist.device_mesh.init_device_mesh("cpu", (2,))
        for part in (*net, net):
            fully_shard(part, mesh=mesh)
        for step in range(9):
            net(torch.ones(2, 8), (RANK, step) == (1, 5)).sum().backward()
    """).expect("desync")
    assert 1 in job.verdict["ranks"] and "not_averaged" not in job.verdict["facts"], job.err


@needs_recorder
@pytest.mark.parametrize("where", ["output.register_hook(fail)", "net.module.trunk.weight.register_hook(fail)"])
def test_an_exception_caught_in_backward(lab, where):
    loop = f"""
    def fail(gradient):
        raise MemoryError("out of memory")
    net = DDP(Net())
    for step in range(9):
        try:
            output = net(True)
            hook = {where} if (RANK, step) == (1, 4) else None
            output.backward()
        except MemoryError:
            hook.remove()
    dist.barrier()
    """
    job = lab.ddp(TWO_HEADS + loop).wait()
    job.expect(job.verdict["kind"], [1], "caught MemoryError", "in step 4", "out of memory")
    assert job.verdict["where"] == lab.line("raise MemoryError") and "find_unused" not in job.screen


@pytest.mark.parametrize("handler", ["logging.exception('stopped')", "pass"])
def test_a_job_whose_ranks_all_catch_their_way_out_of_training_is_ok_and_says_so(lab, handler):
    job = lab.ddp(f"""
        import logging
        logging.basicConfig(level=logging.CRITICAL if RANK else logging.INFO, format="%(filename)s:%(lineno)s")
        def main():
            for step in range(9):
                update(loss_of())
                {{0: 1, 1: 1}}[step]
        try:
            main()
        except Exception:
            {handler}
    """).expect("ok")
    is_seen = handler != "pass" or sys.version_info >= (3, 12)
    assert [(finding["level"], finding["where"]) for finding in job.report["findings"]] == [
        ("note", lab.line("[step]"))
    ] * is_seen
    assert ("caught KeyError" in job.err) == is_seen
    assert handler == "pass" or lab.line(handler) in job.err.splitlines()


def test_exceptions_that_a_healthy_script_catches_draw_nothing(lab):
    job = lab.ddp("""
        import contextlib, logging
        class EarlyStop(Exception):
            pass
        def evaluate():
            try:
                import no_such_plotter
            except ImportError:
                logging.warning("no plots")
        model.second = None
        try:
            for step in range(99):
                try:
                    1 / (step % 2)
                except ZeroDivisionError:
                    logging.error("odd")
                output = model(torch.ones(2, 4)).sum()
                output.backward(inputs=[model.module.weight], retain_graph=True)
                output.backward(inputs=[model.module.bias])
                if step == 20:
                    evaluate()
                    raise EarlyStop
        except EarlyStop:
            logging.exception("done")
        try:
            open("missing")
        except OSError:
            logging.exception("no such file")
    """)
    assert not job.expect("ok").report["warnings"]


@pytest.mark.parametrize(
    ("model", "says"),
    [
        ("nn.Linear(4, 2 if RANK else 3)", "weight is [3, 4] float32 on rank 0, but [2, 4] float32 on ranks 1-2"),
        ("nn.Linear(4, 2, bias=RANK > 0)", "bias is missing on rank 0"),
    ],
)
def test_models_that_differ(lab, model, says):
    job = lab.ddp(f"DDP({model})", n=3).expect("crash", [0], "gave DDP different models", says)
    assert job.verdict["where"] == lab.line(model)


def test_a_group_made_by_its_members_only(lab):
    job = lab.ddp("RANK and dist.new_group([1, 2])\ndist.new_group([0, 1])", "--hang-timeout", 4, n=3)
    job.expect("hang", [0], f"left out new_group at {lab.line('[1, 2]')}", "All ranks must call new_group")


@needs_recorder
def test_a_thread_that_shares_the_group(lab):
    job = lab.ddp("""
        import threading
        def report():
            dist.all_reduce(torch.ones(1))
        thread = threading.Thread(target=report)
        RANK and (thread.start(), thread.join())
        dist.barrier()
    """)
    job.expect("desync", [0, 1], "a second thread", lab.line("dist.all_reduce"))


@needs_recorder
def test_a_distributed_save_in_a_deadlock_is_not_waited_for(lab):
    job = lab.ddp("""
        import torch.distributed.checkpoint as dcp
        RANK or dcp.async_save(model.state_dict(), checkpoint_id="saved").result()
        dist.barrier()
    """)
    job.expect("desync", None, "async_save", "process_group=")
    assert "stopping once" not in job.err


@pytest.mark.parametrize("workers", [0, 2])
def test_the_sample_that_a_loader_failed_on(lab, workers):
    job = lab.plain(PICTURES.format(fault="raise OSError('truncated')", workers=workers), n=1)
    job.expect("crash", [0], "the sample with index 37:")
    assert job.verdict["where"] == lab.line("raise OSError")


@pytest.mark.parametrize(
    ("fault", "what"),
    [("os.kill(os.getpid(), 9)", "worker_died"), ("return torch.ones(3)", "batch")],
)
def test_the_batch_that_a_loader_failed_on(lab, fault, what):
    job = lab.plain(PICTURES.format(fault=fault, workers=2), n=1).expect("crash", [0], "34, 35, 36, 37")
    data = job.verdict["facts"]["bad_data"]
    assert data["what"] == what and 30 not in data["indices"]


@pytest.mark.parametrize("is_caught", [False, True])
def test_a_save_that_fails_names_its_file_and_the_cause(lab, is_caught):
    script = f"""
        import contextlib, resource, torch
        torch.save(1, "whole.pt")
        with contextlib.suppress(RuntimeError):
            torch.save(1, "missing/whole.pt")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with contextlib.suppress({"RuntimeError" * is_caught}):
            torch.save(torch.zeros(1 << 20), "last.pt")
    """
    job = lab.plain(script, n=1).expect("ok" if is_caught else "crash")
    assert "last.pt is incomplete: it has reached the limit on file size" in " ".join(job.err.split())
    assert "whole.pt is" not in job.err


@pytest.mark.fast
@pytest.mark.parametrize("kind", ["threading.Thread", "multiprocessing.Process"])
def test_what_python_waits_for_at_exit(lab, kind):
    script = f"""
        import multiprocessing, threading
        def write_summaries():
            time.sleep(1000)
        {kind}(target=write_summaries).start()
    """
    job = lab.plain(script, "--hang-timeout", 2, "--shutdown-timeout", 1, n=1)
    job.expect("hang", [0], f"the {kind.partition('.')[2].lower()} that runs write_summaries", "daemon=True")


def test_a_connection_error_of_the_scripts_own_is_its_own(lab):
    job = lab.ddp("""
        def main(backend):
            raise ConnectionResetError("Connection reset by peer")
        RANK or main(backend="nccl")
    """)
    job.expect("crash", [0], "ConnectionResetError")
