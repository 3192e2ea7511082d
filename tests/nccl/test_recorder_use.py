"""When the probe reads torch's flight recorder, and what it says when it cannot."""

import pytest
from quiet import expect_quiet, warnings_of

pytestmark = pytest.mark.nccl

COUNTS_READS = """
    c10d, reads = torch._C._distributed_c10d, []
    def counted(dump):
        return lambda **options: reads.append(options["includeCollectives"]) or dump(**options)
    for name in ("_dump_nccl_trace", "_dump_fr_trace"):
        if hasattr(c10d, name):
            setattr(c10d, name, counted(getattr(c10d, name)))
"""


def test_entries_are_read_only_for_a_wait_and_only_once(cuda):
    code = f"""{COUNTS_READS}
    ring = [dist.P2POp(dist.isend, ones, 1 - RANK), dist.P2POp(dist.irecv, ones.clone(), 1 - RANK)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    dist.all_reduce(ones)
    ones.tolist()
    def pause(seconds):
        del reads[:]
        time.sleep(seconds)
    pause(4.5)
    assert reads and not any(reads), "a rank that is only quiet"
    pause(7 * RANK)
    dist.all_reduce(ones)
    ones.tolist()
    print(RANK, sum(reads))
    finish()
    """
    # The waiting rank's are one of all entries, and one of the unfinished with their frames.
    assert sorted(expect_quiet(cuda.train(code)).out.splitlines()) == ["0 2", "1 0"]


@pytest.mark.parametrize("flags", [[], ["--hang-timeout", "3"]], ids=["default", "with a limit"])
def test_without_a_recorder_the_lost_ability_is_named_once(cuda, flags):
    code = f"""
        dist.new_group()
        time.sleep(1000 * RANK * {bool(flags)})
        finish()
    """
    job = cuda.train(code, *flags, env={"TORCH_FR_BUFFER_SIZE": "0", "TORCH_NCCL_TRACE_BUFFER_SIZE": "0"})
    (warning,) = warnings_of(job.expect("hang", [1]) if flags else job.expect("ok"))
    assert "backend cannot be proven" in warning and ("pass --hang-timeout" in warning) != bool(flags)


def test_a_recorder_that_a_later_torch_has_moved_is_not_passed_over_in_silence(cuda):
    code = """
        for name in ("_dump_nccl_trace", "_dump_fr_trace"):
            vars(torch._C._distributed_c10d).pop(name, None)
        torch.cuda.set_device(device)
        dist.init_process_group("nccl")
        dist.all_reduce(torch.ones(1, device=device))
        dist.destroy_process_group()
    """
    (warning,) = warnings_of(cuda.bare(code).expect("ok"))
    assert "backend cannot be proven: ddplaunch cannot read its collectives" in warning
