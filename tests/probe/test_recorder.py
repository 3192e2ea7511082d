"""The backends' adapters, on dumps that several versions of torch wrote for tests/stored/recorder/record.py."""

import copy
import gzip
import math
import pickle
import random

import pytest
from harness import ROOT

from ddplaunch.checks.catalog import findings
from ddplaunch.core.verdicts import judge
from ddplaunch.probe.postmortem.collectives import Budget
from ddplaunch.probe.torch_api.backends import Dump, Gloo, LegacyNccl, Nccl2, number_apart
from ddplaunch.probe.torch_api.entries import Host, Registered
from ddplaunch.probe.torch_api.recorder import GroupStatus, Recorder
from ddplaunch.protocol.observations import Call, Evidence, RankView
from ddplaunch.protocol.verdicts import Policy
from ddplaunch.render.wording import word_verdict

FOLDER = ROOT / "tests/stored/recorder"
LEGACY, NCCL2 = LegacyNccl(Recorder("")), Nccl2(Recorder(""))
# All from the stand-in, but for the one that names a GPU.
ADAPTERS = {"2.4.1": LEGACY, "2.11.0-h200": LEGACY, "2.14.1": LEGACY, "2.15.0": NCCL2, "2.16.0": NCCL2}
pytestmark = pytest.mark.fast
each_version = pytest.mark.parametrize("version", ADAPTERS)


def entries_of(version, rank):
    return pickle.loads(gzip.decompress((FOLDER / f"torch-{version}-rank{rank}.pickle.gz").read_bytes()))["entries"]


def groups_of(adapter, entries, host=None, statuses=None, **known):
    dump, host = Dump(entries, statuses), host or Host(world=2)
    registered = [Registered(name, [0, 1], **{"timeout": 600} | known) for name in "012"]
    return [
        adapter.group(adapter.operations(dump, registration, host), dump, registration, host)
        for registration in registered
    ]


def waiting(rank, groups, quiet=60):
    evidence = Evidence(world=2, groups=groups, call=Call("device", "read"), still=quiet)
    return RankView(rank, quiet=quiet, joined=True, evidence=evidence)


def verdict_on(adapter, entries_by_rank):
    return judge([waiting(rank, groups_of(adapter, entries)) for rank, entries in enumerate(entries_by_rank)], Policy())


@each_version
def test_batches_and_transfers_are_told_from_collectives(version):
    world, pair, last = groups_of(ADAPTERS[version], entries_of(version, 1))
    assert [
        (transfer.name, transfer.peer, transfer.size, transfer.is_batched, transfer.finished)
        for transfer in pair.transfers
    ] == [
        ("send", 0, 32, True, True),
        ("recv", 0, 32, True, True),
    ]
    assert [collective.name for collective in pair.collectives] == ["all_reduce"] and pair.pending is None
    assert [(collective.name, collective.size) for collective in last.collectives if not collective.finished] == [
        ("broadcast", 32)
    ]
    assert [(transfer.name, transfer.seq, transfer.finished, transfer.is_batched) for transfer in world.transfers] == [
        ("recv", 2, False, False)
    ]
    assert world.pending is None
    assert world.collectives[-1].name == ("all_reduce" if version == "2.4.1" else "all_reduce_barrier")
    assert {group.backend for group in (world, pair, last)} == {"nccl"}
    # torch 2.4 gives the parts of an uneven all_gather numbers, and no entries.
    assert world.comparable == (version != "2.4.1")


@each_version
def test_a_pending_collective_has_the_line_that_called_it(version):
    frame = groups_of(ADAPTERS[version], entries_of(version, 0))[2].pending.frames[-1]
    line = 41 if "h200" in version else 39  # of rank 0's last all_reduce, when the dump was made
    assert (frame.file, frame.line) == ("record.py", line)


@each_version
def test_no_moment_before_the_deadlock_is_taken_for_one(version):
    first, second = (entries_of(version, rank) for rank in (0, 1))
    healthy = second[:-2]
    assert all(verdict_on(ADAPTERS[version], [first, healthy[:end]]) is None for end in range(len(healthy) + 1))


@each_version
def test_the_mismatch_is_proven(version):
    verdict = verdict_on(ADAPTERS[version], [entries_of(version, rank) for rank in (0, 1)])
    assert verdict.kind == "desync" and "broadcast of 32 bytes on rank 1" in word_verdict(verdict).details[-1]


def past_the_timeout(groups):
    """Rank 0 has waited for rank 1 for an hour."""
    idle = RankView(1, quiet=3600, joined=True, evidence=Evidence(world=2, recorder="not_needed"))
    return judge([waiting(0, groups, 3600), idle], Policy())


def test_a_job_is_stopped_only_if_the_legacy_watchdog_counts_unfinished_work():
    entries = entries_of("2.14.1", 0)
    group = entries[-1]["pg_id"]
    assert past_the_timeout(groups_of(LEGACY, entries, statuses={group: GroupStatus(2, 1)})).ranks == [1]
    assert past_the_timeout(groups_of(LEGACY, entries, statuses={group: GroupStatus(1, 1)})) is None


def test_an_entry_from_a_capture_is_no_wait():
    entries = entries_of("2.14.1", 1)
    groups = groups_of(LEGACY, entries, Host(world=2, captured_until_ns=entries[-1]["time_created_ns"] + 1))
    assert all(operation.finished for group in groups for operation in (*group.collectives, *group.transfers))


def test_on_nccl2_a_job_is_stopped_only_once_its_watchdog_has_timed_out():
    """Its entries keep the timeout that the group was made with, whatever `set_timeout` has done since."""
    entries = entries_of("2.16.0", 0)
    assert past_the_timeout(groups_of(NCCL2, entries)) is None
    assert past_the_timeout(groups_of(NCCL2, entries, has_failed=True)).ranks == [1]
    assert past_the_timeout(groups_of(NCCL2, entries, has_failed=True, survives_timeouts=True)) is None


@pytest.mark.parametrize("adapter", [NCCL2, Gloo(Recorder(""), is_hooked=True)], ids=["nccl2", "gloo"])
def test_a_call_that_the_backend_refused_is_no_wait_and_no_mismatch(adapter):
    first, second = (entries_of("2.16.0", rank) for rank in (0, 1))
    now = first[-1]["time_created_ns"] + 1
    ours = groups_of(adapter, first, Host(world=2, now_ns=now), failed_at_ns=now, failed_calls=1)
    theirs = groups_of(adapter, second, Host(world=2, now_ns=now))
    assert ours[2].pending is None and theirs[2].pending
    assert judge([waiting(0, ours), waiting(1, theirs)], Policy()) is None
    assert "unprovable" in [finding.kind for finding in findings([waiting(0, ours), waiting(1, theirs)], Policy())]

    unseen = copy.deepcopy(first)  # as if a caller in C++ had been refused, and the script had gone on
    unseen[0] |= {"retired": False, "state": "scheduled"}
    assert groups_of(adapter, unseen, Host(world=2, now_ns=now))[0].pending is None


@pytest.mark.parametrize("lost", [(0, 0), (7, 0), (0, 3), (7, 3)])
def test_two_backends_that_share_one_count_get_their_own_numbers(lost):
    order, rings = random.Random(0).choices([0, 1], k=40), ([], [])
    for shared, backend in enumerate(order, 1):
        entry = {"process_group": ["0"], "pg_id": 0, "is_p2p": False, "time_created_ns": shared}
        rings[backend].append(entry | {"collective_seq_id": shared, "record_id": len(rings[backend])})
    dumps = [Dump(ring[first:], None) for ring, first in zip(rings, lost, strict=True)]
    assert number_apart("0", *dumps) == (not all(lost))
    assert all(lost) or all(
        numbered["collective_seq_id"] == numbered["record_id"] + 1 for dump in dumps for numbered in dump.entries
    )


@pytest.mark.parametrize("recorder", ["not_needed", "put_off"])
def test_nothing_is_proven_about_a_rank_whose_recorder_was_not_read(recorder):
    left = Evidence(world=2, recorder=recorder, has_left=True, call=Call("leaving", "destroy_process_group"), still=60)
    for exit_code in (None, 0):
        other = RankView(1, quiet=60, joined=True, evidence=left, exit_code=exit_code)
        assert judge([waiting(0, groups_of(NCCL2, entries_of("2.16.0", 0))), other], Policy()) is None


def test_a_rank_that_may_be_waiting_is_excused_while_another_works():
    """Though it beats, which would hold an idle rank to its limit."""
    unread = RankView(0, quiet=60, beats=5, joined=True, evidence=Evidence(world=2, still=60, busy=True))
    working = RankView(1, quiet=0, joined=True)
    assert judge([unread, working], Policy(hang_timeout=10)).ranks == [0]
    unread.evidence.recorder = "put_off"
    assert judge([unread, working], Policy(hang_timeout=10)) is None


@pytest.mark.parametrize("seed", range(5))
def test_reading_takes_one_percent_of_a_long_job_and_a_rare_stall_is_read_at_once(seed):
    chance, budget, now, spent = random.Random(seed), Budget(), 0.0, 0.0
    cost = math.exp(chance.uniform(math.log(0.01), math.log(4)))
    while now < 100_000:
        now += chance.uniform(0.1, 1)
        if budget.allows(now):
            now, spent = now + cost, spent + cost
            budget.spend(cost, now)
    assert 0.009 < spent / now < 0.0102
    assert budget.allows(now + 100 * cost)
