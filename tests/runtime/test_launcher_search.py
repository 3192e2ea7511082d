"""A rank that never joins a group is searched for a launcher less and less often, unless a flag needs the probe."""

import itertools
from unittest.mock import Mock

import pytest

from ddplaunch.console.stream import Transcript
from ddplaunch.protocol.observations import RankView
from ddplaunch.protocol.verdicts import Policy
from ddplaunch.runtime.ranks import unwatched
from ddplaunch.runtime.ranks.rank import Rank

LOOKS = [tick / 2 for tick in range(1200)]


@pytest.fixture
def rank(monkeypatch):
    monkeypatch.setattr(unwatched, "tree", Mock())
    monkeypatch.setattr(unwatched.launchers, "find_launcher", lambda *_: ["torchrun"])
    return Rank(RankView(0, pid=1234), Transcript())


def test_searches_grow_rare_and_begin_anew_with_the_next_python(rank):
    search = unwatched.LauncherSearch(rank, "error.json", Policy())
    searched = [now for now in LOOKS if search.finds_one(now)]
    assert searched[:10] == LOOKS[:10] and len(searched) < len(LOOKS) / 8
    assert max(later - earlier for earlier, later in itertools.pairwise(searched)) == 5
    rank.probe = Mock()
    assert all(search.finds_one(600 + now) for now in LOOKS[:10])


@pytest.mark.parametrize("policy", [Policy(stops_at=["replicas"]), Policy(requires=["replicas"]), Policy(max_steps=3)])
def test_every_look_searches_if_a_flag_needs_the_probe(rank, policy):
    search = unwatched.LauncherSearch(rank, "error.json", policy)
    assert all(search.finds_one(now) for now in LOOKS)
