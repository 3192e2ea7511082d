"""Collectives that differed, judged from what the ranks send as they exit."""

import pytest

from ddplaunch.diagnose.unmatched import find_unmatched
from ddplaunch.protocol.facts import Mismatch, Side
from ddplaunch.protocol.observations import Collective, Evidence, Group, RankView
from ddplaunch.protocol.verdicts import Policy

pytestmark = pytest.mark.fast
REDUCE, BROADCAST = ("all_reduce", 32), ("broadcast", 32)
START = [("all_gather", 8), ("broadcast", 20)]
EXTRA = [*START, BROADCAST, REDUCE]


def rank(number, calls, first=1, exit_code=0, world=2, name="0", backend="nccl", **fields):
    collectives = [Collective(seq, *call, finished=True) for seq, call in enumerate(calls, first)]
    group = Group(name, backend, 600, collectives=collectives, entered=first + len(calls) - 1, **fields)
    return RankView(number, exit_code=exit_code, evidence=Evidence(world=world, groups=[group]))


def test_an_extra_broadcast_is_found():
    (finding,) = find_unmatched([rank(0, [*START, REDUCE]), rank(1, EXTRA)], Policy())
    assert (finding.kind, finding.ranks, finding.level) == ("collectives_differ", [0, 1], "warning")
    assert finding.facts[1] == Mismatch(3, [], [Side(*REDUCE, [0]), Side(*BROADCAST, [1])])


def test_an_extra_call_before_all_others_is_found():
    assert find_unmatched([rank(0, [REDUCE]), rank(1, [BROADCAST, REDUCE])], Policy())


def test_tensors_of_different_sizes_are_found():
    (finding,) = find_unmatched([rank(0, [REDUCE]), rank(1, [("all_reduce", 64)])], Policy())
    assert [side.size for side in finding.facts[1].sides] == [32, 64]


NO_PROOF = {
    "equal calls": [rank(0, EXTRA), rank(1, EXTRA)],
    "a call that an exit handler has yet to make": [rank(0, EXTRA), rank(1, EXTRA[:-1])],
    "shifted numbers": [rank(0, [BROADCAST, REDUCE] * 12, first=100), rank(1, [BROADCAST, REDUCE] * 12, first=101)],
    "an empty call on one rank": [rank(0, EXTRA), rank(1, [("all_reduce", 0), *EXTRA])],
    "an exchange that is answered by sends": [rank(0, EXTRA), rank(1, [("all_to_all", 8), *EXTRA])],
    "two names for one call": [rank(0, [("all_gather", 8)]), rank(1, [("_all_gather_base", 8)])],
    "a barrier against its all-reduce": [rank(0, [("all_reduce_barrier", 0)]), rank(1, [("all_reduce", 4)])],
    "a refused call": [rank(0, [*START, REDUCE]), rank(1, EXTRA, failed_calls=1)],
    "captured calls": [rank(0, [*START, REDUCE]), rank(1, EXTRA, comparable=False)],
    "gloo": [rank(0, [REDUCE], backend="gloo"), rank(1, [BROADCAST], backend="gloo")],
    "groups of one name": [rank(0, [REDUCE], members=[0]), rank(1, [BROADCAST], members=[1])],
    "jobs of their own": [rank(0, [REDUCE], world=1), rank(1, [BROADCAST], world=1)],
    "a rank that still runs": [rank(0, [REDUCE]), rank(1, [BROADCAST], exit_code=None)],
    "a rank without last words": [rank(0, [REDUCE]), RankView(1, exit_code=0)],
}


@pytest.mark.parametrize("views", NO_PROOF.values(), ids=NO_PROOF)
def test_what_proves_nothing(views):
    assert not find_unmatched(views, Policy())
