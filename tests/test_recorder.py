"""The recorder's reader, on dumps that the oldest and the newest torch wrote for tests/stored/recorder/record.py."""

import gzip
import pickle

import pytest
from ddplaunch.probe.entries import Host, Registered, summarise
from harness import ROOT

from ddplaunch.diagnose.judge import judge
from ddplaunch.protocol.observations import Call, Evidence, RankView
from ddplaunch.protocol.verdicts import Policy
from ddplaunch.render.wording import word_verdict

FOLDER = ROOT / "tests/stored/recorder"
pytestmark = pytest.mark.parametrize("version", ["2.4.1", "2.14.1"])


def entries_of(version, rank):
    return pickle.loads(gzip.decompress((FOLDER / f"torch-{version}-rank{rank}.pickle.gz").read_bytes()))["entries"]


def groups_of(entries):
    return summarise(entries, {name: Registered([0, 1]) for name in "012"}, Host(world=2))


def verdict_on(entries_by_rank):
    views = []
    for rank, entries in enumerate(entries_by_rank):
        evidence = Evidence(world=2, groups=groups_of(entries), call=Call("device", "read"), still=60)
        views.append(RankView(rank, quiet=60, joined=True, evidence=evidence))
    return judge(views, Policy())


def test_batches_and_transfers_are_told_from_collectives(version):
    world, pair, last = groups_of(entries_of(version, 1))
    assert [(each.name, each.peer, each.is_batched, each.finished) for each in pair.transfers] == [
        ("send", 0, True, True),
        ("recv", 0, True, True),
    ]
    assert [each.name for each in pair.collectives] == ["all_reduce"] and pair.pending is None
    assert [(each.name, each.size) for each in last.collectives if not each.finished] == [("broadcast", 32)]
    assert [(each.name, each.seq, each.finished) for each in world.transfers] == [("recv", 2, False)]
    assert world.pending is None
    assert world.comparable == (
        version != "2.4.1"
    )  # which gives the parts of an uneven all_gather numbers, and no entries


def test_a_pending_collective_has_the_line_that_called_it(version):
    frame = groups_of(entries_of(version, 0))[2].pending.frames[-1]
    assert (FOLDER / frame.file).read_text().splitlines()[frame.line - 1] == "    dist.all_reduce(ones, group=last)"


def test_no_moment_before_the_deadlock_is_taken_for_one(version):
    first, second = (entries_of(version, rank) for rank in (0, 1))
    healthy = second[:-2]
    assert all(verdict_on([first, healthy[:end]]) is None for end in range(len(healthy) + 1))


def test_the_mismatch_is_proven(version):
    verdict = verdict_on([entries_of(version, rank) for rank in (0, 1)])
    assert verdict.kind == "desync" and "broadcast of 32 bytes on rank 1" in word_verdict(verdict).details[-1]
